//! The outcome of checking one implementation's results.

use serde_json::{Map, Value};
use undivided_reference::Finding;

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// A record's `corr`, without `ok` and `failures`.
    pub figures: Map<String, Value>,
    pub largest_error: Option<f64>,
    pub sampled: bool,
    /// There was no reference to compare with.
    pub unchecked: bool,
    /// Empty if it passed.
    pub failures: Vec<String>,
}

impl Verdict {
    /// `reference` names what the results were compared with. `names` has the name of each finding's tensor.
    pub fn new(reference: &str, names: &[&str], findings: &[Finding]) -> Self {
        let tensor = |(&name, finding): (&&str, &Finding)| {
            let figures = serde_json::json!({
                "absmax": finding.largest_error,
                "plain_absmax": finding.plain_error,
                "allowance_used": finding.allowance_used,
                "rms_ratio": finding.rms_ratio,
                "rows": finding.rows,
                "checked_rows": finding.checked_rows,
                "failure": finding.failure,
            });
            (name.to_owned(), figures)
        };
        let mean = |figure: fn(&Finding) -> f64| findings.iter().map(figure).sum::<f64>() / findings.len() as f64;
        let largest_error = findings.iter().map(|finding| finding.largest_error).fold(0.0, f64::max);
        let sampled = findings.iter().any(|finding| finding.checked_rows < finding.rows);
        let figures = [
            ("ref", reference.into()),
            ("rtol", Value::Null),
            ("atol", Value::Null),
            ("absmax", largest_error.into()),
            ("mae", mean(|finding| finding.mean_error).into()),
            ("mse", mean(|finding| finding.mean_square_error).into()),
            ("sampled", sampled.into()),
            ("tensors", names.iter().zip(findings).map(tensor).collect()),
        ];
        Self {
            figures: figures.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            largest_error: Some(largest_error),
            sampled,
            unchecked: false,
            failures: findings.iter().filter_map(|finding| finding.failure.clone()).collect(),
        }
    }

    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }

    /// Merges a later check, described by `occasion`. The first check that fails supplies the figures.
    pub fn add(&mut self, occasion: &str, mut later: Self) {
        if self.passed() && !later.passed() {
            later.failures.iter_mut().for_each(|failure| *failure = format!("{occasion}, {failure}"));
            *self = later;
        }
    }
}
