//! What judging a tensor found. Each operation has its own allowance, and all report their errors in this way.

use undivided_core::DType;

use crate::{Output, rounded};

/// How one tensor compares with the reference.
#[derive(Clone, Debug)]
pub struct Finding {
    pub output: Output,
    /// The rows compared with the reference, of `rows`.
    pub checked_rows: usize,
    pub rows: usize,
    /// Infinite if a NaN or an infinity is on one side only.
    pub largest_error: f64,
    pub mean_error: f64,
    pub mean_square_error: f64,
    /// The largest error of plain attention. For other operations, that of rounding the right values.
    pub plain_error: f64,
    /// The largest share of its allowance that an element's error takes. Above 1 fails.
    pub allowance_used: f64,
    /// The RMS error over that of rounding only P and the output, where that rule applies.
    pub rms_ratio: Option<f64>,
    /// Where the tensor is wrong, and by how much.
    pub failure: Option<String>,
}

/// One element, compared.
#[derive(Clone, Copy, Default)]
pub struct Element {
    pub index: [usize; 4],
    pub got: f64,
    /// `None` if sampling left it out, and it is only known that it must be finite.
    pub exact: Option<f64>,
    pub allowed: f64,
}

#[derive(Default)]
pub struct Errors {
    worst: Element,
    allowance_used: f64,
    count: usize,
    wrong: usize,
    largest: f64,
    sum: f64,
    squares: f64,
    of_rounding: f64,
}

/// Zero where both are NaN, or the same infinity in `dtype`; infinite where only one is not finite.
fn distance(dtype: DType, got: f64, exact: f64) -> f64 {
    match (got - exact).abs() {
        error if error.is_finite() => error,
        _ if got == rounded(dtype, exact) || (got.is_nan() && exact.is_nan()) => 0.0,
        _ => f64::INFINITY,
    }
}

impl Errors {
    pub fn note(&mut self, dtype: DType, element: Element) {
        let error = element.exact.map_or(f64::INFINITY, |exact| distance(dtype, element.got, exact));
        let used = if error == 0.0 || error.is_infinite() { error } else { error / element.allowed };
        let of_rounding = element.exact.map_or(0.0, |exact| distance(dtype, rounded(dtype, exact), exact));
        self.count += 1;
        self.wrong += usize::from(used > 1.0);
        (self.largest, self.of_rounding) = (self.largest.max(error), self.of_rounding.max(of_rounding));
        (self.sum, self.squares) = (self.sum + error, self.squares + error * error);
        if used > self.allowance_used {
            (self.worst, self.allowance_used) = (element, used);
        }
    }

    pub fn merged(self, other: Self) -> Self {
        Self {
            worst: if other.allowance_used > self.allowance_used { other.worst } else { self.worst },
            allowance_used: self.allowance_used.max(other.allowance_used),
            count: self.count + other.count,
            wrong: self.wrong + other.wrong,
            largest: self.largest.max(other.largest),
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            of_rounding: self.of_rounding.max(other.of_rounding),
        }
    }

    /// `describe` names the tensor and the element at an index.
    pub fn finding(self, checked_rows: usize, rows: usize, describe: impl Fn([usize; 4]) -> String) -> Finding {
        let Self { worst: Element { index, got, exact, allowed }, count, wrong, .. } = self;
        let failure = (wrong > 0).then(|| {
            let wanted = exact.map_or("must be finite".into(), |exact| {
                let error = (got - exact).abs();
                format!("the reference has {exact:.6e}: off by {error:.2e}, where {allowed:.2e} is allowed")
            });
            format!("{} is {got:.6e} but {wanted} ({wrong} of {count} wrong)", describe(index))
        });
        Finding {
            output: Output::Out,
            checked_rows,
            rows,
            largest_error: self.largest,
            mean_error: self.sum / count.max(1) as f64,
            mean_square_error: self.squares / count.max(1) as f64,
            plain_error: self.of_rounding,
            allowance_used: self.allowance_used,
            rms_ratio: None,
            failure,
        }
    }
}
