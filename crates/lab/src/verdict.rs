//! What the checks found of one contender's results.

use serde_json::{Map, Value};
use undivided_reference as reference;

/// How one result compares with the reference.
#[derive(Clone, Debug, Default)]
pub struct Finding {
    /// The result's name, such as `out`.
    pub output: String,
    /// The rows compared with the reference, of `rows`.
    pub checked_rows: usize,
    pub rows: usize,
    /// Infinite if a NaN or an infinity is on one side only.
    pub largest_error: f64,
    pub mean_error: f64,
    pub mean_square_error: f64,
    /// The largest error of a plain implementation, where the rule rests on that.
    pub plain_error: Option<f64>,
    /// The largest share of its allowance that an element's error takes. Above 1 fails.
    pub allowance_used: f64,
    /// The RMS error over the least that the type allows, where the rule looks at that.
    pub rms_ratio: Option<f64>,
    /// Where the result is wrong, and by how much.
    pub failure: Option<String>,
}

impl From<reference::Finding> for Finding {
    fn from(finding: reference::Finding) -> Self {
        Self {
            output: finding.output.to_string(),
            checked_rows: finding.checked_rows,
            rows: finding.rows,
            largest_error: finding.largest_error,
            mean_error: finding.mean_error,
            mean_square_error: finding.mean_square_error,
            plain_error: Some(finding.plain_error),
            allowance_used: finding.allowance_used,
            rms_ratio: finding.rms_ratio,
            failure: finding.failure,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// A record's `corr`, less `ok` and `failures`.
    pub figures: Map<String, Value>,
    pub largest_error: Option<f64>,
    pub sampled: bool,
    /// There was nothing to compare with.
    pub unchecked: bool,
    /// Empty if it passed.
    pub failures: Vec<String>,
}

impl Verdict {
    /// `reference` names what the results were compared with.
    pub fn new(reference: &str, findings: &[Finding]) -> Self {
        let tensor = |finding: &Finding| {
            let figures = serde_json::json!({
                "absmax": finding.largest_error,
                "plain_absmax": finding.plain_error,
                "allowance_used": finding.allowance_used,
                "rms_ratio": finding.rms_ratio,
                "rows": finding.rows,
                "checked_rows": finding.checked_rows,
                "failure": finding.failure,
            });
            (finding.output.clone(), figures)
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
            ("tensors", findings.iter().map(tensor).collect()),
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

    /// Takes in a later check, made on that `occasion`. The figures are those of the first check that fails.
    pub fn add(&mut self, occasion: &str, mut later: Self) {
        if self.passed() && !later.passed() {
            later.failures.iter_mut().for_each(|failure| *failure = format!("{occasion}, {failure}"));
            *self = later;
        }
    }
}
