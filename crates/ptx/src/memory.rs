//! Pointers to global and to shared memory. Offsets count bytes.

use std::fmt::{self, Display};
use std::ops::Add;

use crate::module::emit;
use crate::value::list;
use crate::{F32, Float, I32, I64, Pred, Register};

/// An address in global memory.
#[derive(Clone, Copy)]
pub struct Pointer(pub(crate) I64);

/// An address in this block's shared memory.
#[derive(Clone, Copy)]
pub struct SharedPointer(pub(crate) I32);

macro_rules! plain_access {
    ($pointer:ident, $offset:ident, $space:literal) => {
        impl Display for $pointer {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                write!(formatter, "[{}]", self.0)
            }
        }

        impl<R: Into<$offset>> Add<R> for $pointer {
            type Output = Self;
            fn add(self, bytes: R) -> Self {
                Self(self.0 + bytes)
            }
        }

        impl $pointer {
            pub fn load<R: Register>(self) -> R {
                R::compute(format_args!("ld.{}.{}", $space, R::BITS), self)
            }

            /// Two or four values, aligned to their joint size.
            pub fn load_vector<R: Register, const COUNT: usize>(self) -> [R; COUNT] {
                let values = [(); COUNT].map(|()| R::unset());
                emit!("ld.{}.v{COUNT}.{} {}, {self};", $space, R::BITS, list(&values));
                values
            }

            pub fn store<R: Register>(self, value: R) {
                emit!("st.{}.{} {self}, {};", $space, R::BITS, value.in_register());
            }

            /// Two or four values, aligned to their joint size.
            pub fn store_vector<R: Register>(self, values: &[R]) {
                emit!("st.{}.v{}.{} {self}, {};", $space, values.len(), R::BITS, list(values));
            }
        }
    };
}
plain_access!(Pointer, I64, "global");
plain_access!(SharedPointer, I32, "shared");

impl SharedPointer {
    /// Two bytes, extended with zeros.
    pub fn load_half_word(self) -> I32 {
        I32::compute("ld.shared.u16", self)
    }
}

impl Pointer {
    /// The place of element `index`, each being `bytes` long. The product has 64 bits.
    pub fn index(self, index: impl Into<I32>, bytes: usize) -> Self {
        let index = index.into();
        match index.constant() {
            Some(index) => self + i64::from(index) * bytes as i64,
            None => Self(I64::compute("mad.wide.s32", format_args!("{index}, {bytes}, {}", self.0))),
        }
    }

    /// The place of an element of a tensor whose strides count bytes.
    pub fn strided(self, indices: &[I32], strides: &[I64]) -> Self {
        indices.iter().zip(strides).fold(self, |place, (index, &stride)| place + index.widen() * stride)
    }

    /// The given lane's pointer. The whole warp must take part.
    pub fn shuffle(self, lane: I32) -> Self {
        Self(I64::compute("mov.b64", list(&self.0.halves().map(|half| crate::warp::shuffle(half, lane)))))
    }

    /// The place at an address that the kernel has computed as a number.
    pub fn at(address: I64) -> Self {
        Self(address.in_register())
    }

    /// 1 or 2 bytes, extended with zeros. Unlike [`Self::load_bits_if`], it is dropped if nothing reads it.
    pub fn load_bits(self, bytes: usize) -> I32 {
        I32::compute(format_args!("ld.global.u{}", 8 * bytes), self)
    }

    pub fn is_null(self) -> Pred {
        self.0.eq(0i64)
    }

    /// 1, 2 or 4 bytes, extended with zeros. Where `test` is false nothing is read, and the result is zero.
    pub fn load_bits_if(self, test: Pred, bytes: usize) -> I32 {
        self.load_words_if(test, bytes, 0)[0]
    }

    /// 1, 2, 4, 8 or 16 aligned bytes. Where `test` is false nothing is read, and each word is `otherwise`.
    pub fn load_words_if(self, test: Pred, bytes: usize, otherwise: i32) -> Vec<I32> {
        let words: Vec<I32> = (0..bytes.div_ceil(4)).map(|_| I32::variable(otherwise)).collect();
        let guard = if test.constant() == Some(true) { String::new() } else { format!("@{} ", test.in_register()) };
        match words[..] {
            [bits] => emit!("{guard}ld.global.u{} {bits}, {self};", 8 * bytes),
            _ => emit!("{guard}ld.global.v{}.b32 {}, {self};", words.len(), list(&words)),
        }
        words
    }

    /// From here up to an address that is a multiple of `bytes`, a power of two.
    pub fn bytes_to_multiple(self, bytes: usize) -> I32 {
        -self.0.halves()[0] & (bytes - 1)
    }

    /// The low 1, 2 or 4 bytes of `bits`.
    pub fn store_bits(self, bits: I32, bytes: usize) {
        emit!("st.global.u{} {self}, {};", 8 * bytes, bits.in_register());
    }

    /// [`Self::store_bits`] where `test` holds, without a branch.
    pub fn store_bits_if(self, test: Pred, bits: I32, bytes: usize) {
        emit!("@{} st.global.u{} {self}, {};", test.in_register(), 8 * bytes, bits.in_register());
    }

    pub fn load_float(self, float: Float) -> F32 {
        float.decode(self.load_bits_if(true.into(), float.bytes()))
    }

    pub fn store_float(self, float: Float, value: F32) {
        self.store_bits(float.encode(value), float.bytes());
    }

    /// Four adjacent values, aligned to their joint size.
    pub fn load_four(self, float: Float) -> [F32; 4] {
        match float {
            Float::F32 => self.load_vector(),
            Float::E4m3 => crate::e4m3::unpack(self.load()),
            Float::Half(half) => {
                let pairs = self.load_vector::<I32, 2>().map(|pair| half.unpack(pair));
                std::array::from_fn(|at| pairs[at / 2][at % 2])
            }
        }
    }

    /// Adjacent values of 4, 8 or 16 bytes in all, and at least two, aligned to their joint size.
    pub fn store_floats(self, float: Float, values: &[F32]) {
        if float == Float::F32 {
            return self.store_vector(values);
        }
        match float.pack(values)[..] {
            [word] => self.store(word),
            ref words => self.store_vector(words),
        }
    }

    /// Loads into variables, bypassing L1: for what another block wrote in this launch.
    pub fn reload_into(self, variables: &[F32]) {
        emit!("ld.global.cg.v{}.f32 {}, {self};", variables.len(), list(variables));
    }

    /// Whoever reads this by [`Self::load_acquire`] also sees all that this thread wrote or saw before.
    pub fn store_release(self, value: impl Into<I32>) {
        emit!("st.release.gpu.global.b32 {self}, {};", value.into());
    }

    pub fn load_acquire(self) -> I32 {
        let value = I32::unset();
        emit!("ld.acquire.gpu.global.b32 {value}, {self};");
        value
    }

    /// Adds atomically, and returns the value before.
    pub fn fetch_add(self, term: impl Into<I32>) -> I32 {
        let before = I32::unset();
        emit!("atom.relaxed.gpu.global.add.u32 {before}, {self}, {};", term.into());
        before
    }

    /// `atomicInc`: counts from 0 to `last` and wraps. Returns the value before.
    pub fn fetch_increment(self, last: I32) -> I32 {
        let before = I32::unset();
        emit!("atom.relaxed.gpu.global.inc.u32 {before}, {self}, {last};");
        before
    }

    /// Adds atomically.
    pub fn add_float(self, term: F32) {
        emit!("red.relaxed.gpu.global.add.f32 {self}, {term};");
    }

    /// [`Self::add_float`] where `test` holds, without a branch.
    pub fn add_float_if(self, test: Pred, term: F32) {
        emit!("@{} red.relaxed.gpu.global.add.f32 {self}, {};", test.in_register(), term.in_register());
    }

    /// Adds atomically where `test` holds, without a branch.
    pub fn add_integer_if(self, test: Pred, term: I64) {
        emit!("@{} red.relaxed.gpu.global.add.u64 {self}, {};", test.in_register(), term.in_register());
    }

    /// An atomic maximum where `test` holds, without a branch.
    pub fn raise_if(self, test: Pred, value: I32) {
        emit!("@{} red.relaxed.gpu.global.max.s32 {self}, {};", test.in_register(), value.in_register());
    }

    /// Prefetches this address's line into L2.
    pub fn prefetch(self) {
        emit!("prefetch.global.L2 {self};");
    }
}
