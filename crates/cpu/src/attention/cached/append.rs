//! What comes before attention: new keys and values go into the cache, and RoPE rotates queries and new keys.

use undivided_core::allocation::list;
use undivided_core::attention::{CacheWrite, CachedProblem, Located, Place, Rotary};
use undivided_core::{Result, View};

use crate::memory::{Matrix, Memory, Scratch};
use crate::simd::Simd;
use crate::tile::Tile;

/// All heads of one token of a (batch, tokens, heads, dim) view.
fn heads_of(memory: Memory, view: &View, batch: usize, token: usize) -> Matrix {
    memory.tokens(&view.rearranged([0, 2, 1, 3].map(Some)), batch, token, 0..view.shape()[2])
}

/// Copies a token's heads. On the way it applies RoPE, and then divides by an FP8 cache's scales.
struct TokenCopier<S: Simd> {
    memory: Memory,
    heads: Tile<S>,
    /// With room for its cosines and its sines.
    rotary: Option<(Rotary, [Tile<S>; 2])>,
    scales: Option<View>,
    /// One token of the source's type, through which rotated rows are rounded on their way to another type.
    rounded: Option<Scratch>,
}

impl<S: Simd> TokenCopier<S> {
    fn new(simd: S, memory: Memory, source: &View, rotary: Option<Rotary>) -> Result<Self> {
        let row = |rotary: Rotary| Tile::new(simd, 1, rotary.pairs());
        let rotary = rotary.map(|rotary| Ok((rotary, [row(rotary)?, row(rotary)?]))).transpose()?;
        let heads = Tile::new(simd, source.shape()[2], source.shape()[3])?;
        Ok(Self { memory, heads, rotary, scales: None, rounded: None })
    }

    fn into_cache(self, source: &View, cache: &View, scales: Option<View>) -> Result<Self> {
        let token = View::contiguous("a token", 0, source.dtype, &[1, 1, source.shape()[2], source.shape()[3]])?;
        let rounded = (self.rotary.is_some() && source.dtype != cache.dtype).then(|| Scratch::new(token));
        Ok(Self { scales, rounded: rounded.transpose()?, ..self })
    }

    fn copy(&mut self, source: Matrix, target: Matrix, sequence: usize, position: usize) {
        source.load(&mut self.heads);
        if let Some((rotary, [cos, sin])) = &mut self.rotary {
            for (table, row) in [(rotary.cos, &mut *cos), (rotary.sin, &mut *sin)] {
                let table = table.rearranged([None, Some(0), None, Some(1)]);
                self.memory.tokens(&table, 0, 0, position..position + 1).load(row);
            }
            let lanes = self.heads.width() * S::LANES;
            for head in self.heads.floats_mut().chunks_exact_mut(lanes) {
                for (pair, (cos, sin)) in cos.floats().iter().zip(sin.floats()).take(rotary.pairs()).enumerate() {
                    let [first, second] = rotary.columns(pair);
                    let (x, y) = (head[first], head[second]);
                    [head[first], head[second]] = [x * cos - y * sin, y * cos + x * sin];
                }
            }
        }
        if let Some(token) = &self.rounded {
            let token = heads_of(self.memory, &token.view, 0, 0);
            token.store(&self.heads);
            token.load(&mut self.heads);
        }
        if let Some(scales) = &self.scales {
            let lanes = self.heads.width() * S::LANES;
            for (head, row) in self.heads.floats_mut().chunks_exact_mut(lanes).take(source.size()[0]).enumerate() {
                let scale = self.memory.get(scales, &[sequence, head]);
                row.iter_mut().for_each(|value| *value /= scale);
            }
        }
        target.store(&self.heads);
    }
}

/// One thread writes, so sequences that name the same slot do not race: the last one wins.
pub fn append<S: Simd>(simd: S, memory: Memory, problem: &CachedProblem, sequences: &[Located]) -> Result<()> {
    let CachedProblem { attention, cache } = problem;
    let operands = [(cache.new_k, &attention.k, cache.rotary), (cache.new_v, &attention.v, None)];
    for (which, (new, target, rotary)) in operands.into_iter().enumerate() {
        let Some(new) = new.filter(|new| new.elements() > 0) else { continue };
        let scales = cache.scales.for_writing(&new).both()[which];
        let mut copier = TokenCopier::new(simd, memory, &new, rotary)?.into_cache(&new, target, scales)?;
        for located @ Located { sequence, appended, .. } in sequences {
            for (token, slot) in (sequence.query_start..).zip(appended.clone()) {
                let source = heads_of(memory, &new, sequence.batch, token);
                let Place { page, offset } = located.place(slot);
                copier.copy(source, heads_of(memory, target, page, offset), sequence.index, slot);
            }
        }
    }
    Ok(())
}

/// The same, to listed slots. All are checked before any is written.
pub fn write_cache<S: Simd>(simd: S, memory: Memory, pass: &CacheWrite) -> Result<()> {
    let places = list(pass.tokens(), |token| pass.place(token, memory.wide_integer(&pass.slots, &[token])))?;
    let [k_scale, v_scale] = pass.scales.for_writing(&pass.new_k).both();
    for (new, target, scales) in [(Some(pass.new_k), &pass.k_cache, k_scale), (pass.new_v, &pass.v_cache, v_scale)] {
        let Some(new) = new.filter(|new| new.elements() > 0) else { continue };
        let mut copier = TokenCopier::new(simd, memory, &new, None)?.into_cache(&new, target, scales)?;
        for (token, place) in places.iter().enumerate() {
            let Some(Place { page, offset }) = *place else { continue };
            copier.copy(heads_of(memory, &new, 0, token), heads_of(memory, target, page, offset), 0, 0);
        }
    }
    Ok(())
}

/// `None` without RoPE. Tokens in no sequence are not written.
pub fn rotated_queries<S: Simd>(
    simd: S,
    memory: Memory,
    problem: &CachedProblem,
    sequences: &[Located],
) -> Result<Option<Scratch>> {
    let q = &problem.attention.q;
    let Some(rotary) = problem.cache.rotary.filter(|_| q.elements() > 0) else { return Ok(None) };
    let rotated = Scratch::new(View::contiguous("q", 0, q.dtype, q.shape())?)?;
    let mut copier = TokenCopier::new(simd, memory, q, Some(rotary))?;
    for located @ Located { sequence, .. } in sequences {
        for query in 0..sequence.queries {
            let token = sequence.query_start + query;
            let [source, target] = [q, &rotated.view].map(|view| heads_of(memory, view, sequence.batch, token));
            copier.copy(source, target, sequence.index, located.position(query, rotary.queries));
        }
    }
    Ok(Some(rotated))
}
