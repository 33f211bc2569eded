//! Division of signed integers that rounds down, as Python's `//` does. A divisor of 0 gives 0.

use crate::{I32, I64, Register, branch, for_range};

impl I32 {
    pub fn div_floor(self, divisor: Self) -> Self {
        let quotient = Self::compute("div.s32", format_args!("{}, {}", self.in_register(), divisor.in_register()));
        let is_rounded_up = (self - quotient * divisor).ne(0) & (self ^ divisor).lt(0);
        divisor.eq(0).select(0, quotient - is_rounded_up.select(1, 0))
    }
}

impl I64 {
    /// `div.s64` would be a function call, at which ptxas serializes a kernel's wgmmas.
    pub fn div_floor(self, divisor: Self) -> Self {
        let (dividend, size, quotient, remainder) = (self.abs(), divisor.abs(), Self::unset(), Self::unset());
        let short = || {
            let (whole, rest) = dividend.halves()[0].div_rem(size.halves()[0]);
            quotient.set(whole.widen());
            remainder.set(rest.widen());
        };
        // Long division: the dividend's bits leave `quotient` at the top, and the result's enter at the bottom.
        let long = || {
            quotient.set(dividend);
            remainder.set(0i64);
            for_range(0, 64, 1, |_| {
                let rest = remainder + remainder - quotient.shift_right(63.into());
                let is_short = rest.below(size);
                remainder.set(is_short.select(rest, rest - size));
                quotient.set(quotient + quotient + is_short.select(0i64, 1i64));
            });
        };
        branch((dividend | size).below(1i64 << 31), short, long);
        let negative = remainder.eq(0i64).select(0i64, -1i64) - quotient;
        divisor.eq(0i64).select(0i64, (self ^ divisor).lt(0i64).select(negative, quotient))
    }
}
