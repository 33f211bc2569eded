//! Products of a constant and powers of run-time parameters.
//!
//! The host evaluates them, so `x·scale / cap` costs a kernel one multiplication. Powers cancel symbolically, so
//! `scale / scale` is 1 even if the scale is 0.

pub const MAX_PARAMETERS: usize = 34;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Monomial {
    /// The bits of an f64, which can be hashed.
    coefficient: u64,
    powers: [i16; MAX_PARAMETERS],
}

impl Monomial {
    pub fn constant(value: f64) -> Self {
        Self { coefficient: value.to_bits(), powers: [0; MAX_PARAMETERS] }
    }

    pub fn parameter(index: usize) -> Self {
        let mut parameter = Self::constant(1.0);
        parameter.powers[index] = 1;
        parameter
    }

    pub fn as_constant(self) -> Option<f64> {
        (self.powers == [0; MAX_PARAMETERS]).then(|| self.coefficient())
    }

    pub fn recip(self) -> Self {
        Self { coefficient: self.coefficient().recip().to_bits(), powers: self.powers.map(|power| -power) }
    }

    pub fn evaluate(self, parameters: &[f64]) -> f64 {
        let used = self.powers.iter().enumerate().filter(|(_, power)| **power != 0);
        used.fold(self.coefficient(), |product, (index, &power)| product * parameters[index].powi(power.into()))
    }

    fn coefficient(self) -> f64 {
        f64::from_bits(self.coefficient)
    }

    pub fn times(self, other: Self) -> Self {
        let powers = std::array::from_fn(|index| self.powers[index] + other.powers[index]);
        Self { coefficient: (self.coefficient() * other.coefficient()).to_bits(), powers }
    }
}
