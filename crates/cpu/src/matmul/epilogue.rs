//! The GEMM's epilogue on a tile of accumulators.

use undivided_core::Result;
use undivided_core::matmul::{self, Captured};
use undivided_expr::Leaf;

use super::Operands;
use crate::simd::Simd;
use crate::simd::expr::{Evaluator, Source};
use crate::tile::Tile;

/// One thread's evaluators and tiles.
pub struct Epilogue<S: Simd> {
    /// Of the two results. `None` leaves the accumulators as they are.
    evaluators: [Option<Evaluator<S>>; 2],
    /// Made for the first block. Their rows and columns cover every later one, or they are made again.
    room: Option<Room<S>>,
}

struct Room<S: Simd> {
    size: [usize; 2],
    captured: matmul::Epilogue<Tile<S>>,
    second: Tile<S>,
    /// Where the bias in `captured` lies, and its size: the blocks of a column share a bias of one row.
    bias: Option<(usize, [usize; 2], usize)>,
}

impl<S: Simd> Epilogue<S> {
    pub fn new(simd: S, operands: &Operands) -> Self {
        let programs = (!operands.epilogue.is_identity()).then(|| operands.epilogue.programs());
        Self { evaluators: [0, 1].map(|result| programs.map(|it| Evaluator::new(simd, it[result]))), room: None }
    }

    /// Writes all of a block, whose accumulators are the first rows and columns of `accs`.
    pub fn finish(&mut self, accs: &mut Tile<S>, block: &Operands) -> Result<()> {
        let [Some(first), Some(second)] = &mut self.evaluators else {
            [block.out].into_iter().chain(block.second).for_each(|out| out.store(accs));
            return Ok(());
        };
        let (simd, size @ [rows, columns]) = (accs.simd, [block.out.size()[0], accs.width() * S::LANES]);
        let room = match &mut self.room {
            Some(room) if room.size[0] >= rows && room.size[1] >= columns => room,
            room => {
                let tile = || Tile::new(simd, rows, columns);
                room.insert(Room {
                    size,
                    captured: block.epilogue.try_map(|_, _| tile())?,
                    second: tile()?,
                    bias: None,
                })
            }
        };
        for (which, matrix) in block.epilogue.iter() {
            let place = Some((matrix.address_of(0, 0), matrix.size(), columns));
            if which == Captured::Bias && std::mem::replace(&mut room.bias, place) == place {
                continue;
            }
            let tile = room.captured[which].as_mut().expect("all blocks capture the same tensors");
            tile.reshape(rows, columns);
            matrix.load_at(tile, 0);
        }
        let source = |leaf| match room.captured.iter().find(|(which, _)| leaf == Leaf::Input(which.input())) {
            Some((_, tile)) => Source::Tile(tile.vectors()),
            None => Source::Own,
        };
        let length = rows * accs.width();
        if let Some(out) = block.second {
            room.second.reshape(rows, columns);
            room.second.vectors_mut().copy_from_slice(&accs.vectors()[..length]);
            second.run(room.second.vectors_mut(), 1, None, &[], source);
            out.store(&room.second);
        }
        first.run(&mut accs.vectors_mut()[..length], 1, None, &[], source);
        block.out.store(accs);
        Ok(())
    }
}
