//! Quantiles, and confidence intervals for the ratio of two sets of samples.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// The fraction of samples trimmed from each end.
const TRIMMED: f64 = 0.2;

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut sorted: Vec<_> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted
}

/// Quantile q of n values is the sorted one at floor(q(n − 1)).
pub fn quantile(values: &[f64], fraction: f64) -> f64 {
    sorted(values.iter().copied())[(fraction * (values.len() - 1) as f64) as usize]
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

#[derive(Clone, Copy, Debug)]
struct StandardError {
    squared: f64,
    degrees_of_freedom: f64,
}

/// The trimmed mean of the log times, and its standard error by Yuen's method.
fn trimmed(times: &[f64]) -> (f64, StandardError) {
    let logarithms = sorted(times.iter().map(|time| time.ln()));
    let cut = (TRIMMED * times.len() as f64) as usize;
    let middle = &logarithms[cut..times.len() - cut];
    let kept = middle.len() as f64;
    let winsorized = || logarithms.iter().map(|value| value.clamp(middle[0], middle[middle.len() - 1]));
    let centre = winsorized().sum::<f64>() / times.len() as f64;
    let squares: f64 = winsorized().map(|value| (value - centre).powi(2)).sum();
    let error = StandardError { squared: squares / (kept * (kept - 1.0)), degrees_of_freedom: kept - 1.0 };
    (middle.iter().sum::<f64>() / kept, error)
}

/// The logarithm of the ratio of new times to old ones.
#[derive(Clone, Copy, Debug)]
pub struct LogRatio {
    pub mean: f64,
    /// `None` if either side has only one sample.
    error: Option<StandardError>,
}

impl LogRatio {
    pub fn new(old: &[f64], new: &[f64]) -> Self {
        let ((old_mean, before), (new_mean, after)) = (trimmed(old), trimmed(new));
        let squared = (before.squared + after.squared).max(1e-24);
        // Welch-Satterthwaite.
        let term = |error: StandardError| error.squared.powi(2) / error.degrees_of_freedom;
        let error =
            StandardError { squared, degrees_of_freedom: squared.powi(2) / (term(before) + term(after)).max(1e-60) };
        Self { mean: new_mean - old_mean, error: (old.len().min(new.len()) > 1).then_some(error) }
    }

    /// The squared standard error within the two runs.
    pub fn variance(&self) -> Option<f64> {
        self.error.map(|error| error.squared)
    }

    /// Half the width of the confidence interval at significance `alpha`. `drift` is the variance between runs.
    pub fn margin(&self, alpha: f64, drift: f64) -> Option<f64> {
        let StandardError { squared: variance, degrees_of_freedom: freedom } = self.error?;
        let freedom = (freedom * ((variance + drift) / variance).powi(2)).clamp(1.0, 200.0);
        Some(StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - alpha / 2.0) * (variance + drift).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_round_down() {
        let values = [5.0, 1.0, 4.0, 2.0, 3.0];
        assert_eq!([0.1, 0.5, 0.9, 1.0].map(|fraction| quantile(&values, fraction)), [1.0, 3.0, 4.0, 5.0]);
    }

    #[test]
    fn a_margin_is_yuens_and_ignores_one_outlier() {
        let times = |logarithms: [f64; 5]| logarithms.map(f64::exp);
        let log_ratio = LogRatio::new(&times([-9.0, 1.0, 2.0, 3.0, 4.0]), &times([0.0, 2.0, 3.0, 4.0, 90.0]));
        // Each side has a squared error of 4 / (3 · 2), and t is 2.776 at four degrees of freedom.
        assert!((log_ratio.mean - 1.0).abs() < 1e-12);
        assert!((log_ratio.margin(0.05, 0.0).unwrap() - 2.776 * (4.0f64 / 3.0).sqrt()).abs() < 1e-3);
        assert_eq!(LogRatio::new(&[1.0], &[1.0, 2.0]).margin(0.05, 0.0), None);
    }
}
