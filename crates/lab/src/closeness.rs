//! Compares any two tensors of numbers, with a tolerance that scales with the data.

use crate::inputs::unravel;
use crate::verdict::Finding;

/// A contiguous tensor on the host.
pub struct Numbers {
    /// Of f64 if it is wide, and otherwise of f32.
    pub bytes: Box<dyn AsRef<[u8]>>,
    pub wide: bool,
    pub shape: Vec<usize>,
}

impl Numbers {
    pub fn values(&self) -> impl Iterator<Item = f64> {
        let (wide, narrow): (&[u8], &[u8]) =
            if self.wide { ((*self.bytes).as_ref(), &[]) } else { (&[], (*self.bytes).as_ref()) };
        let narrow = narrow.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_ne_bytes(bytes)));
        wide.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes)).chain(narrow)
    }

    /// The largest magnitude and the root mean square, of the finite values.
    pub fn magnitudes(&self) -> (f64, f64) {
        let add = |(largest, squares, count): (f64, f64, f64), value: f64| {
            (largest.max(value.abs()), squares + value * value, count + 1.0)
        };
        let (largest, squares, count) = self.values().filter(|value| value.is_finite()).fold((0.0, 0.0, 0.0), add);
        (largest, (squares / count.max(1.0)).sqrt())
    }
}

/// An element passes if |result − reference| ≤ absolute + relative · |reference|.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
    /// Whether NaN on both sides, or the same infinity, passes.
    pub equal_nonfinite: bool,
}

impl Tolerance {
    /// An absolute tolerance is meant for values of about 1. Where all are smaller, it shrinks with the largest.
    pub fn scaled(self, reference: &Numbers) -> Self {
        let (largest, _) = reference.magnitudes();
        Self { absolute: self.absolute * if largest > 0.0 { largest.min(1.0) } else { 1.0 }, ..self }
    }

    pub fn judge(self, name: &str, result: &Numbers, reference: &Numbers) -> Finding {
        let count: usize = reference.shape.iter().product();
        let mut finding = Finding { output: name.into(), rows: count, checked_rows: count, ..Finding::default() };
        if result.shape != reference.shape {
            let failure = largest_difference(name, result, reference);
            return Finding { largest_error: f64::INFINITY, failure, ..finding };
        }
        let (mut wrong, mut worst) = (0, None);
        for (at, (got, exact)) in result.values().zip(reference.values()).enumerate() {
            let allowed = self.absolute + self.relative * exact.abs();
            let (error, used) = match (got - exact).abs() {
                0.0 => continue,
                error if error.is_finite() => (error, error / allowed),
                _ if self.equal_nonfinite && (got == exact || got.is_nan() && exact.is_nan()) => continue,
                _ => (f64::INFINITY, f64::INFINITY),
            };
            finding.largest_error = finding.largest_error.max(error);
            finding.mean_error += error;
            finding.mean_square_error += error * error;
            wrong += usize::from(used > 1.0);
            if used > finding.allowance_used {
                (finding.allowance_used, worst) = (used, Some((at, got, exact, allowed)));
            }
        }
        finding.mean_error /= count.max(1) as f64;
        finding.mean_square_error /= count.max(1) as f64;
        finding.failure = worst.filter(|_| wrong > 0).map(|(at, got, exact, allowed)| {
            let off = match (got - exact).abs() {
                error if error.is_finite() => format!(": off by {error:.2e}, where {allowed:.2e} is allowed"),
                _ => String::new(),
            };
            let index = unravel(at, &reference.shape);
            format!(
                "{name} at {index:?} is {got:.6e} but the reference has {exact:.6e}{off} ({wrong} of {count} wrong)"
            )
        });
        finding
    }
}

/// Where two tensors differ most, in words.
pub fn largest_difference(name: &str, result: &Numbers, reference: &Numbers) -> Option<String> {
    if result.shape != reference.shape {
        return Some(format!("{name} has the shape {:?} but the reference has {:?}", result.shape, reference.shape));
    }
    let differs = |(_, (got, exact)): &(usize, (f64, f64))| got != exact && !(got.is_nan() && exact.is_nan());
    let error = |&(_, (got, exact)): &(usize, (f64, f64))| (got - exact).abs();
    let differing = result.values().zip(reference.values()).enumerate().filter(differs);
    // NaN without a sign is the greatest in this order, and of equals the first is kept.
    let worst @ (at, (got, exact)) = differing.min_by(|one, other| error(other).total_cmp(&error(one)))?;
    let (index, error) = (unravel(at, &reference.shape), error(&worst));
    Some(format!("{name} at {index:?} is {got:.6e} but the reference has {exact:.6e}: off by {error:.2e}"))
}
