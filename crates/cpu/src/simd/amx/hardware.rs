//! The real instructions, in assembly since their intrinsics are not in stable Rust.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _MM_HINT_T1, _mm_prefetch};
use std::cell::Cell;
use std::sync::atomic::{AtomicU8, Ordering};

use super::{Block, Instructions, TILE, run_on};

/// In EDX of CPUID's leaf 7.
const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
const XFEATURE_XTILEDATA: libc::c_long = 18;

/// Linux lets a process use the tiles only after it has asked, since they add 8 KB to each signal's frame.
pub fn is_usable() -> bool {
    const UNKNOWN: u8 = 2;
    // Not a `OnceLock`: a fork while another thread fills one would block the child for ever.
    static KNOWN: AtomicU8 = AtomicU8::new(UNKNOWN);
    if KNOWN.load(Ordering::Acquire) == UNKNOWN {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: a CPU with AVX-512 has that leaf.
        let features = || unsafe { __cpuid_count(7, 0).edx };
        let is_present = is_x86_feature_detected!("avx512bf16") && features() & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE;
        // SAFETY: the request takes no address.
        let is_granted =
            || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 };
        KNOWN.store((is_present && is_granted()).into(), Ordering::Release);
    }
    KNOWN.load(Ordering::Acquire) == 1
}

/// The operand of `ldtilecfg`. All zeros release the tiles.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Config([u8; 64]);

impl Config {
    /// `!=` would call `bcmp`.
    #[inline(always)]
    fn differs_from(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |bits, (own, other)| bits | (own ^ other)) != 0
    }
}

/// Palette 1, with all eight registers at their full size. Edges are padded instead.
static WHOLE_TILES: Config = {
    let (mut bytes, mut tile) = ([0; 64], 0);
    bytes[0] = 1;
    while tile < 8 {
        (bytes[16 + 2 * tile], bytes[48 + tile]) = ((TILE * size_of::<f32>()) as u8, TILE as u8);
        tile += 1;
    }
    Config(bytes)
};

thread_local! {
    /// What this thread had before ours. oneDNN shares torch's threads, and may count on finding it again.
    static DISPLACED: Cell<Option<Config>> = const { Cell::new(None) };
}

/// # Safety
/// [`is_usable`] holds, and `config` is valid.
unsafe fn load_config(config: &Config) {
    // SAFETY: this function's own contract. The compiler keeps nothing in tile registers.
    unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(nostack, readonly, preserves_flags)) }
}

pub fn release() {
    if let Some(config) = DISPLACED.take() {
        // SAFETY: the CPU itself has stored it.
        unsafe { load_config(&config) }
    }
}

/// # Safety
/// [`is_usable`] holds, and every tile of `block` lies within its slice.
pub unsafe fn run(block: &mut Block) {
    // A signal's Python handler can run torch between two blocks, so the configuration is read each time. That takes a
    // tenth as long as loading it.
    let mut current = Config([0; 64]);
    // SAFETY: this function's own contract.
    unsafe {
        asm!("sttilecfg [{}]", in(reg) &raw mut current, options(nostack, preserves_flags));
        if current.differs_from(&WHOLE_TILES) {
            DISPLACED.set(Some(current));
            load_config(&WHOLE_TILES);
        }
        run_on(&mut Configured(()), block);
    }
}

/// Proves that this thread has [`WHOLE_TILES`].
struct Configured(());

impl Instructions for Configured {
    #[inline(always)]
    fn zero<const TMM: usize>(&mut self) {
        // SAFETY: `self` proves the register.
        unsafe { asm!("tilezero tmm{}", const TMM, options(nostack, nomem, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TMM: usize>(&mut self, from: *const f32, stride: usize, is_streamed: bool) {
        macro_rules! load {
            ($text:literal) => {
                asm!($text, const TMM, in(reg) from, in(reg) stride, options(nostack, readonly, preserves_flags))
            };
        }
        // SAFETY: `self` proves the register, and the caller the memory.
        unsafe {
            match is_streamed {
                true => load!("tileloaddt1 tmm{}, [{} + {}*4]"),
                false => load!("tileloadd tmm{}, [{} + {}*4]"),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const TMM: usize>(&mut self, to: *mut f32, stride: usize) {
        // SAFETY: `self` proves the register, and the caller the memory.
        unsafe {
            asm!(
                "tilestored [{} + {}*4], tmm{}",
                in(reg) to, in(reg) stride, const TMM,
                options(nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    fn dot<const C: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: `self` proves the registers.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags))
        }
    }

    #[inline(always)]
    fn prefetch(&self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}
