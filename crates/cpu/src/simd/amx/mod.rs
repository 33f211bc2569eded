//! AMX, Intel's matrix unit: eight tile registers of 16 rows by 64 bytes, and `tdpbf16ps`, which adds the product of
//! two tiles of bf16 pairs to a tile of f32.
//!
//! Its operands are laid out as for `vdpbf16ps`, so it replaces only the GEMMs' inner loops. Everything else is
//! AVX-512, and the two meet in memory.

#![cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), allow(dead_code))]

mod gemm;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod hardware;
#[cfg(feature = "amx-model")]
pub mod model;

pub use self::gemm::multiply;

/// Rows in a tile, and lanes in each row.
pub const TILE: usize = 16;
/// Rows and columns of the microkernel. Its 2 × 2 accumulators leave two registers for each operand, so that each
/// `tdpbf16ps` needs one load.
pub const BLOCK: usize = 2 * TILE;

/// A way to run the microkernel. A value exists only if it can run here.
#[derive(Clone, Copy)]
pub struct Amx(unsafe fn(&mut Block));

impl Amx {
    pub fn detect() -> Option<Self> {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if hardware::is_usable() {
            return Some(Self(hardware::run));
        }
        None
    }

    /// Runs the microkernel.
    pub fn multiply(self, mut block: Block) {
        let ([down, across], steps) = (block.tiles, block.steps);
        assert!(block.tiles.iter().all(|tiles| (1..=2).contains(tiles)));
        assert!(block.a.holds([down, steps]) && block.b.holds([steps, across]) && block.c.holds([down, across]));
        // SAFETY: `self` proves the instructions, and every tile lies within its slice.
        unsafe { self.0(&mut block) }
    }
}

/// Ends a thread's use of the tile registers, if it has used them.
pub fn release() {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    hardware::release();
}

/// A matrix as a grid of tiles.
#[derive(Clone, Copy)]
pub struct Grid<Lanes> {
    pub lanes: Lanes,
    /// Lanes to a tile's next row.
    pub stride: usize,
    /// Lanes to the tile below, and to the tile on the right.
    pub tile_strides: [usize; 2],
}

impl<Lanes: AsRef<[f32]>> Grid<Lanes> {
    pub fn row_major(lanes: Lanes, stride: usize) -> Self {
        Self { lanes, stride, tile_strides: [TILE * stride, TILE] }
    }

    fn offset(&self, down: usize, across: usize) -> usize {
        down * self.tile_strides[0] + across * self.tile_strides[1]
    }

    fn holds(&self, [down, across]: [usize; 2]) -> bool {
        let end = || self.offset(down - 1, across - 1) + (TILE - 1) * self.stride + TILE;
        down == 0 || across == 0 || end() <= self.lanes.as_ref().len()
    }
}

/// One call of the microkernel: `c += a · b`.
pub struct Block<'a> {
    pub a: Grid<&'a [f32]>,
    pub b: Grid<&'a [f32]>,
    pub c: Grid<&'a mut [f32]>,
    /// Of `c`, down and across: 1 or 2.
    pub tiles: [usize; 2],
    /// Tiles along K.
    pub steps: usize,
    /// Whether to leave out the old values of `c`.
    pub overwrites: bool,
    /// Whether `b` is too large for L1, and should not push `a` out of it.
    pub streams_b: bool,
    /// Addresses to prefetch meanwhile.
    pub ahead: &'a [usize],
}

/// The instructions, on registers by number. Addresses are of 16 rows of 16 lanes, `stride` lanes apart.
trait Instructions {
    fn zero<const TMM: usize>(&mut self);

    /// # Safety
    /// The tile can be read.
    unsafe fn load<const TMM: usize>(&mut self, from: *const f32, stride: usize, is_streamed: bool);

    /// # Safety
    /// The tile can be written.
    unsafe fn store<const TMM: usize>(&mut self, to: *mut f32, stride: usize);

    fn dot<const C: usize, const A: usize, const B: usize>(&mut self);

    fn prefetch(&self, _address: usize) {}
}

/// # Safety
/// Every tile of `block` lies within its slice.
#[inline(always)]
unsafe fn run_on(unit: &mut impl Instructions, block: &mut Block) {
    // SAFETY: this function's own contract.
    unsafe {
        match block.tiles {
            [2, 2] => microkernel::<true, true>(unit, block),
            [2, _] => microkernel::<true, false>(unit, block),
            [_, 2] => microkernel::<false, true>(unit, block),
            _ => microkernel::<false, false>(unit, block),
        }
    }
}

/// Registers 0 to 3 are the accumulators, 4 and 5 hold A, and 6 and 7 hold B.
///
/// # Safety
/// As for [`run_on`].
#[inline(always)]
unsafe fn microkernel<const TALL: bool, const WIDE: bool>(unit: &mut impl Instructions, block: &mut Block) {
    let Block { ref a, ref b, ref mut c, steps, overwrites, streams_b, ahead, .. } = *block;
    let out = c.lanes.as_mut_ptr();
    macro_rules! for_each_accumulator {
        (|$tmm:ident, $place:ident| $work:expr) => {
            for_each_accumulator!(|$tmm, $place| $work, 0 true, 1 WIDE, 2 TALL, 3 TALL && WIDE)
        };
        (|$tmm:ident, $place:ident| $work:expr, $($number:literal $is_used:expr),*) => {$(
            if $is_used {
                const $tmm: usize = $number;
                let $place = out.add(c.offset($tmm / 2, $tmm % 2));
                $work
            }
        )*};
    }
    let mut ahead = ahead.chunks(if ahead.is_empty() { 1 } else { ahead.len().div_ceil(steps.max(1)) });
    // SAFETY: this function's own contract.
    unsafe {
        for_each_accumulator!(|TMM, place| match overwrites {
            true => unit.zero::<TMM>(),
            false => unit.load::<TMM>(place, c.stride, false),
        });
        // Tile registers are not renamed, so each load comes as long as possible after its register's last use.
        for step in 0..steps {
            unit.load::<4>(a.lanes.as_ptr().add(a.offset(0, step)), a.stride, false);
            unit.load::<6>(b.lanes.as_ptr().add(b.offset(step, 0)), b.stride, streams_b);
            unit.dot::<0, 4, 6>();
            if WIDE {
                unit.load::<7>(b.lanes.as_ptr().add(b.offset(step, 1)), b.stride, streams_b);
                unit.dot::<1, 4, 7>();
            }
            if TALL {
                unit.load::<5>(a.lanes.as_ptr().add(a.offset(1, step)), a.stride, false);
                unit.dot::<2, 5, 6>();
            }
            if TALL && WIDE {
                unit.dot::<3, 5, 7>();
            }
            ahead.next().unwrap_or_default().iter().for_each(|&address| unit.prefetch(address));
        }
        for_each_accumulator!(|TMM, place| unit.store::<TMM>(place, c.stride));
    }
}
