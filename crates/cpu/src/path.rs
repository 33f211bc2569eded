//! The instruction sets by name, and the step from a name to the code for it.

use undivided_core::{Error, ErrorKind, Result, ensure};

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};

/// An instruction set that the kernels can run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    /// As [`Self::Avx512`], with bf16 GEMMs on AMX. Only on Linux.
    Amx,
    /// For tests: bf16 on a software model of that, and other types as [`Self::Scalar`].
    #[cfg(feature = "amx-model")]
    AmxModel,
    /// AVX-512 F, BW, DQ and VL, with its bf16 dot products where the CPU has them.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON, on 64-bit Arm.
    Neon,
    /// Plain Rust, for any CPU.
    Scalar,
}

impl Path {
    /// Fastest first.
    pub const ALL: [Self; 5] = [Self::Amx, Self::Avx512, Self::Avx2, Self::Neon, Self::Scalar];

    /// The fastest path of this CPU.
    pub fn best() -> Self {
        Self::ALL.into_iter().find(|path| path.is_available()).unwrap_or(Self::Scalar)
    }

    /// The paths that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|path| path.is_available()).collect()
    }

    /// The path called `name`, if this CPU can run it.
    pub fn named(name: &str) -> Result<Self> {
        let Some(path) = Self::ALL.into_iter().find(|path| path.name() == name) else {
            let message = format!("expected one of this CPU's paths ({}), got {name:?}", Self::available_names());
            return Err(Error::new(ErrorKind::Value, message));
        };
        ensure!(path.is_available(), Unsupported, "{}", path.unavailable());
        Ok(path)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            #[cfg(feature = "amx-model")]
            Self::AmxModel => "amx-model",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Scalar => "scalar",
        }
    }

    fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx => Avx512::with_amx().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::<false>::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().is_some(),
            path => path == Self::Scalar,
        }
    }

    /// The path that takes what a matrix unit does not.
    pub(crate) fn of_vectors(self) -> Self {
        match self {
            Self::Amx if self.is_available() => Self::Avx512,
            #[cfg(feature = "amx-model")]
            Self::AmxModel => Self::Scalar,
            path => path,
        }
    }

    fn available_names() -> String {
        Self::available().into_iter().map(Self::name).collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn unavailable(self) -> Error {
        let message = format!(
            "expected one of this CPU's paths ({}), got {}, which is unavailable",
            Self::available_names(),
            self.name()
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}

/// Evaluates `$work` with `$simd` as the instruction set that a runner asks for, given the type that it multiplies,
/// if any.
macro_rules! dispatch {
    ($runner:expr, $dtype:expr, |$simd:ident| $work:expr) => {
        match ($runner.path, $dtype) {
            #[cfg(target_arch = "x86_64")]
            (Path::Amx | Path::Avx512, undivided_core::DType::Bf16) => match $runner.pairs() {
                Some($simd) => $work,
                None => dispatch!($runner, |$simd| $work),
            },
            #[cfg(feature = "amx-model")]
            (Path::AmxModel, undivided_core::DType::Bf16) => {
                let $simd = simd::amx::model::Model;
                $work
            }
            _ => dispatch!($runner, |$simd| $work),
        }
    };
    ($runner:expr, |$simd:ident| $work:expr) => {{
        let path = $runner.path;
        let done = match path.of_vectors() {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512 => simd::Avx512::<false>::detect().map(|$simd| $work),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2 => simd::Avx2::detect().map(|$simd| $work),
            #[cfg(target_arch = "aarch64")]
            Path::Neon => simd::Neon::detect().map(|$simd| $work),
            Path::Scalar => Some(simd::Scalar).map(|$simd| $work),
            _ => None,
        };
        done.unwrap_or_else(|| Err(path.unavailable()))
    }};
}
pub(crate) use dispatch;
