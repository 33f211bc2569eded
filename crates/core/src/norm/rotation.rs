//! RoPE as the last step of a row.

use super::broadcasts;
use crate::attention::Layout;
use crate::check::{ensure_float, ensure_same_dtype, ensure_shape};
use crate::{DType, Result, View, ensure};

/// Which columns rotate together, and by which entries of the tables.
///
/// Columns (a, b) become (a·cos − b·sin, b·cos + a·sin).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pairing {
    /// A row is a whole number of heads, which all rotate alike.
    pub head_dim: usize,
    /// Pair `i` is columns `2i` and `2i + 1`; otherwise `i` and `i + pairs`.
    pub interleaved: bool,
    /// Whether the tables have an entry for each rotated column, as models write them, and not for each pair.
    pub per_column: bool,
    /// Applies the transposed matrix, which is the gradient.
    pub transposed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// Without positions, all axes but the last broadcast to the rows. With them, (positions, entries).
    pub cos: View,
    pub sin: View,
    /// int32 or int64. It broadcasts to the rows, and has a last axis of one element.
    pub positions: Option<View>,
    pub pairing: Pairing,
}

impl Rotation {
    /// For `x` with the axes of attention's q, dense or packed, and tables of (positions, pairs). `positions` is
    /// (tokens) or (batch, tokens), and by default counts from 0.
    pub fn of_tokens(
        x: &View,
        layout: Layout,
        [cos, sin]: [View; 2],
        interleaved: bool,
        positions: Option<View>,
    ) -> Result<Self> {
        let shape = x.shape();
        ensure!(
            shape.len() == 4 || (shape.len() == 3 && layout == Layout::Bshd),
            Value,
            "expected x with 4 axes, or with layout bshd (tokens, heads, dim), got shape {shape:?}"
        );
        ensure!(
            cos.shape().len() == 2,
            Value,
            "expected rotary's cos of shape (positions, pairs), got {:?}",
            cos.shape()
        );
        ensure_shape("rotary's sin", &sin, cos.shape())?;
        let (head_dim, tokens) =
            (shape[shape.len() - 1], shape[shape.len() - if layout == Layout::Bshd { 3 } else { 2 }]);
        let pairing = Pairing { head_dim, interleaved, per_column: false, transposed: false };
        let spread = |view: View, batch, tokens, last| match (shape.len(), layout) {
            (3, _) => view.rearranged([tokens, None, last]),
            (_, Layout::Bshd) => view.rearranged([batch, tokens, None, last]),
            _ => view.rearranged([batch, None, tokens, last]),
        };
        let Some(positions) = positions else {
            let [covered, pairs] = [0, 1].map(|axis| cos.shape()[axis]);
            ensure!(tokens <= covered, Value, "expected rotary to cover {tokens} tokens, got {covered} positions");
            let first =
                |table: View| View::new("rotary", table.address, table.dtype, &[tokens, pairs], table.strides());
            let [cos, sin] = [first(cos)?, first(sin)?].map(|table| spread(table, None, Some(0), Some(1)));
            return Ok(Self { cos, sin, positions: None, pairing });
        };
        let batch = if shape.len() == 4 { shape[0] } else { 1 };
        ensure!(
            positions.shape().last() == Some(&tokens) && broadcasts(positions.shape(), &[batch, tokens]),
            Value,
            "expected positions of shape [{tokens}] or [{batch}, {tokens}], got {:?}",
            positions.shape()
        );
        let positions = Some(spread(positions.broadcastable::<2>(), Some(0), Some(1), None));
        Ok(Self { cos, sin, positions, pairing })
    }

    pub(super) fn check(&self, x: &View) -> Result<()> {
        let (Self { cos, sin, .. }, Pairing { head_dim, per_column, .. }) = (self, self.pairing);
        let (rows, columns) = x.shape().split_at(x.shape().len() - 1);
        ensure_float("rotary's cos", cos)?;
        ensure_same_dtype("rotary's sin", sin, "its cos", cos.dtype)?;
        ensure_shape("rotary's sin", sin, cos.shape())?;
        ensure!(
            columns[0].is_multiple_of(head_dim),
            Value,
            "expected whole heads of {head_dim}, got {columns:?} columns"
        );
        let (entries, leading) = cos.shape().split_last().unwrap_or((&0, &[]));
        ensure!(
            (1..=head_dim / 2).contains(&self.pairs()) && (!per_column || entries.is_multiple_of(2)),
            Value,
            "expected rotary's cos with 1 to {} pairs for head dim {head_dim}, got {entries} entries",
            head_dim / 2
        );
        let Some(positions) = self.positions else {
            let fits = broadcasts(leading, rows);
            ensure!(fits, Value, "expected rotary's cos to broadcast to the rows {rows:?}, got {:?}", cos.shape());
            return Ok(());
        };
        let dtype = positions.dtype;
        ensure!(matches!(dtype, DType::I32 | DType::I64), Type, "expected positions to be int32 or int64, got {dtype}");
        ensure!(
            matches!(leading, [1..=0x7FFF_FFFF]),
            Value,
            "expected rotary's cos with 1 to 2^31 - 1 positions, got shape {:?}",
            cos.shape()
        );
        let fits = matches!(positions.shape().split_last(), Some((1, own)) if broadcasts(own, rows));
        ensure!(fits, Value, "expected positions that broadcast to the rows {rows:?}, got {:?}", positions.shape());
        Ok(())
    }

    /// Tables that positions index get those on their third axis.
    pub(super) fn arranged(self, arrange: impl Fn(View) -> View) -> Self {
        let table = |view: View| if self.positions.is_some() { view.broadcastable::<4>() } else { arrange(view) };
        Self { cos: table(self.cos), sin: table(self.sin), positions: self.positions.map(&arrange), ..self }
    }

    pub fn transposed(self) -> Self {
        Self { pairing: Pairing { transposed: !self.pairing.transposed, ..self.pairing }, ..self }
    }

    /// In each head. Its columns from twice this on are left as they are.
    pub fn pairs(&self) -> usize {
        self.cos.shape().last().map_or(0, |entries| entries >> usize::from(self.pairing.per_column))
    }

    /// In a pass with positions, the rows of the tables.
    pub fn covered(&self) -> usize {
        self.cos.shape()[2]
    }

    /// In a pass, the row of the tables for a position.
    pub fn checked_position(&self, position: i64) -> Result<usize> {
        let last = self.covered() as i64 - 1;
        ensure!((0..=last).contains(&position), Value, "expected positions from 0 to {last}, got {position}");
        Ok(position as usize)
    }
}
