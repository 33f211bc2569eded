//! What is said of samples.

/// Quantile q of n values is the sorted one at floor(q(n − 1)).
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(share * (sorted.len() - 1) as f64) as usize]
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

#[test]
fn quantiles_round_down() {
    let values = [5.0, 1.0, 4.0, 2.0, 3.0];
    assert_eq!([0.1, 0.5, 0.9, 1.0].map(|share| quantile(&values, share)), [1.0, 3.0, 4.0, 5.0]);
}
