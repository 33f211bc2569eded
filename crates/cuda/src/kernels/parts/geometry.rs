//! Sequences and windows on the GPU, with the meaning that `undivided_core::attention` gives them.
//!
//! A tile's rows are queries (forward, dQ) or keys (dK, dV), and its columns are the others. Everything here works for
//! either [`Side`].

use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, I32, I64, Pred, parameters};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Batching {
    #[default]
    Dense,
    Padded,
    Packed,
}

/// The sides on which a window hides keys. Causal is `Right`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Bounds {
    #[default]
    None,
    Right,
    Both,
}

/// Whether a tile's rows are queries or keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Queries,
    Keys,
}

impl Side {
    pub fn other(self) -> Self {
        self.pick(Self::Keys, Self::Queries)
    }

    pub fn pick<T>(self, queries: T, keys: T) -> T {
        match self {
            Self::Queries => queries,
            Self::Keys => keys,
        }
    }

    /// Turns (query, key) into (row, column), and back.
    pub fn orient<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        match self {
            Self::Queries => [first, second],
            Self::Keys => [second, first],
        }
    }
}

/// The backward kernels take tensors in pairs. This index is for those with q's head dim: Q, K, dQ and dK.
pub const QK: usize = 0;
/// The index for those with v's head dim: V, dO and dV.
pub const VO: usize = 1;

impl Batching {
    /// Whether a sequence may use only some of its batch entry's tokens on `side`.
    pub fn is_ragged(self, side: Side) -> bool {
        self == Self::Packed || (self == Self::Padded && side == Side::Keys)
    }
}

parameters! {
    pub struct GeometryArguments => GeometryParameters {
        sequences: i32,
        heads: i32,
        /// Query heads for each KV head (GQA).
        group: i32,
        /// The extents of the token axes of q and of k.
        queries: i32,
        keys: i32,
        diagonal: i32,
        /// Otherwise the diagonal is bottom-right aligned: the last query sees the last key.
        diagonal_is_given: i32,
        left: i32,
        right: i32,
        /// The starts and the ends of key ranges, or `cu_seqlens` of queries and of keys.
        lengths: [Address; 2],
        length_strides: [i64; 2],
    }
}

/// A range of a batch entry's tokens.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: I32,
    pub length: I32,
}

#[derive(Clone, Copy)]
pub struct Sequence {
    pub index: I32,
    pub batch: I32,
    pub queries: Span,
    pub keys: Span,
    pub diagonal: I32,
}

impl Sequence {
    pub fn span(&self, side: Side) -> Span {
        side.pick(self.queries, self.keys)
    }
}

/// Packed tokens before the first sequence, and those after the last, are two more sequences that see nothing, so that
/// their results get written.
pub const GAPS: usize = 2;

impl GeometryParameters {
    pub fn tokens(&self, side: Side) -> I32 {
        side.pick(self.queries, self.keys)
    }

    /// An entry of one of the two `lengths`.
    pub fn length(&self, table: usize, at: I32) -> I32 {
        self.lengths[table].strided(&[at], &[self.length_strides[table]]).load()
    }

    /// Reads a sequence's lengths. With bad ones it is empty on that side, so it touches neither stray memory nor
    /// another sequence's. [`GAPS`] have only rows.
    pub fn sequence(&self, batching: Batching, side: Side, index: I32) -> Sequence {
        let read = |table: usize, at: I32| self.length(table, at);
        let between = |start: I32, end: I32, tokens: I32| {
            let fits = end.below(tokens + 1) & start.below(end + 1);
            Span { start: fits.select(start, 0), length: fits.select(end - start, 0) }
        };
        let [all_queries, all_keys] = [self.queries, self.keys].map(|length| Span { start: 0.into(), length });
        let (batch, [queries, keys], padding) = match batching {
            Batching::Dense => (index, [all_queries, all_keys], 0.into()),
            Batching::Padded => {
                let keys = between(read(0, index), read(1, index), self.keys);
                (index, [all_queries, keys], keys.start)
            }
            Batching::Packed => {
                let (is_real, is_leading) = (index.lt(self.sequences), index.eq(self.sequences));
                let spans = [(0, Side::Queries), (1, Side::Keys)].map(|(table, of)| {
                    let (start, end) =
                        (read(table, index.min(self.sequences)), read(table, is_real.select(index + 1, 0)));
                    let tokens = self.tokens(of);
                    match of == side {
                        true => {
                            between(is_leading.select(0, start), (is_real | is_leading).select(end, tokens), tokens)
                        }
                        false => between(start, is_real.select(end, 0), tokens),
                    }
                });
                (0.into(), spans, I32::from(0))
            }
        };
        let diagonal = self.diagonal_is_given.ne(0).select(self.diagonal - padding, keys.length - queries.length);
        Sequence { index, batch, queries, keys, diagonal }
    }

    pub fn band(&self, bounds: Bounds, side: Side, sequence: &Sequence) -> Band {
        let reach = [(bounds == Bounds::Both).then_some(self.left), (bounds != Bounds::None).then_some(self.right)];
        let [before, after] = side.orient(reach);
        let diagonal = side.pick(sequence.diagonal, -sequence.diagonal);
        Band {
            low: before.map(|before| diagonal - before),
            high: after.map(|after| diagonal + after + 1),
            columns: sequence.span(side.other()).length,
            rows: (side == Side::Keys).then_some(sequence.keys.length),
        }
    }

    /// The index of a sequence's query in the flattened LSE.
    pub fn row_number(&self, sequence: &Sequence, head: I32, query: I32) -> I64 {
        let pair = sequence.batch.widen() * self.heads.widen() + head.widen();
        pair * self.queries.widen() + (sequence.queries.start + query).widen()
    }
}

/// The band of the score matrix that the window leaves: the columns that each row sees.
#[derive(Clone, Copy)]
pub struct Band {
    low: Option<I32>,
    high: Option<I32>,
    columns: I32,
    /// Set if rows are keys: those beyond the sequence would add to dQ. Queries beyond it touch nothing, so they need
    /// no test.
    rows: Option<I32>,
}

impl Band {
    pub fn has_row(&self, row: I32) -> Pred {
        self.rows.map_or(true.into(), |rows| row.lt(rows))
    }

    /// The first column that `row` sees, which may be negative; `None` if all rows see column 0.
    pub fn start(&self, row: I32) -> Option<I32> {
        self.low.map(|low| row + low)
    }

    /// The end of the columns that `row` sees, which may be negative.
    pub fn end(&self, row: I32) -> I32 {
        self.high.map_or(self.columns, |high| (row + high).min(self.columns))
    }
}

/// The coordinates, within their sequence, of one thread's fragment of a block of scores.
#[derive(Clone, Copy)]
pub struct ScoreCoords {
    pub side: Side,
    pub sequence: Sequence,
    /// The query head.
    pub head: I32,
    /// The first row of the warp, and the first column of the block.
    pub warp_row: I32,
    pub block_column: I32,
    /// The row and the column of the thread's first element.
    pub row: I32,
    pub column: I32,
}

impl ScoreCoords {
    pub fn new(side: Side, sequence: Sequence, head: I32, warp_row: I32, block_column: I32) -> Self {
        let [row, column] = Accumulator::origin();
        Self { side, sequence, head, warp_row, block_column, row: warp_row + row, column: block_column + column }
    }

    /// The thread's two rows.
    pub fn rows(&self) -> [I32; 2] {
        [0, 1].map(|half| self.row + Cell::HALVES_APART * half)
    }

    pub fn row_span(&self) -> Span {
        self.sequence.span(self.side)
    }

    pub fn column_span(&self) -> Span {
        self.sequence.span(self.side.other())
    }
}
