//! Runs many cases at once, and tells of all that fail.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use undivided_core::Result;

use crate::{Backend, Outcome, Tier};

/// A case of any operation.
pub trait Checked: Sync {
    fn name(&self) -> &str;

    fn tier(&self) -> Tier;

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome>;

    /// [`Self::judge`], with an error as a failure.
    fn check(&self, backend: &mut dyn Backend) -> Outcome {
        self.judge(backend).unwrap_or_else(|error| Outcome { failures: vec![error.to_string()], ..Outcome::default() })
    }
}

/// What came of each case that the filter kept.
pub struct Report {
    pub path: String,
    pub outcomes: BTreeMap<String, Outcome>,
    pub elapsed: Duration,
}

/// Whether this run is for daily work, as `scripts/test --quick` is.
pub fn is_quick() -> bool {
    env::var_os("UNDIVIDED_QUICK").is_some()
}

fn is_kept(name: &str, filter: &str) -> bool {
    let (drops, keeps): (Vec<_>, Vec<_>) = filter.split_terminator(',').partition(|text| text.starts_with('-'));
    (keeps.is_empty() || keeps.iter().any(|text| name.contains(text)))
        && !drops.iter().any(|text| name.contains(&text[1..]))
}

/// Which of how many equal shares of the cases this process takes.
pub fn share() -> (usize, usize) {
    let text = env::var("UNDIVIDED_CASES_SHARE").unwrap_or_else(|_| "0/1".into());
    let numbers = text.split_once('/').and_then(|(share, shares)| share.parse().ok().zip(shares.parse().ok()));
    numbers.filter(|(share, shares)| share < shares).expect("UNDIVIDED_CASES_SHARE is like 0/4, 1/4, 2/4 or 3/4")
}

fn check_guarded<Path: Backend>(case: &impl Checked, backend: &impl Fn() -> Path) -> Outcome {
    catch_unwind(AssertUnwindSafe(|| case.check(&mut backend()))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Outcome { failures: vec![format!("panicked: {}", message.unwrap_or_default())], ..Outcome::default() }
    })
}

/// Whether the environment's filter keeps a name.
pub fn is_chosen(name: &str) -> bool {
    is_kept(name, &env::var("UNDIVIDED_CASES").unwrap_or_default())
}

/// The cases that the environment's filter and share leave to this process, the largest last.
pub fn chosen<Case: Checked>(cases: &[Case]) -> Vec<&Case> {
    let (share, shares) = share();
    let mut kept: Vec<_> = cases.iter().filter(|case| is_chosen(case.name())).collect();
    kept.sort_by_key(|case| case.tier());
    kept.into_iter().skip(share).step_by(shares).collect()
}

/// Runs `cases` on a thread for each core of this share. `backend` is called once for each case, on the
/// thread that runs it.
pub fn run<Path: Backend>(path: &str, cases: &[impl Checked], backend: impl Fn() -> Path + Sync) -> Report {
    let (verbose, start) = (env::var_os("UNDIVIDED_CASES_VERBOSE").is_some(), Instant::now());
    // The largest are taken first, so that no thread is left with one at the end.
    let (waiting, outcomes) = (Mutex::new(chosen(cases)), Mutex::new(BTreeMap::new()));
    let next = || waiting.lock().unwrap().pop();
    let work = || {
        while let Some(case) = next() {
            let start = Instant::now();
            if verbose {
                eprintln!("{path}: {} starts", case.name());
            }
            let outcome = check_guarded(case, &backend);
            if verbose {
                eprintln!("{path}: {} ends after {:.2?}: {outcome:.2?}", case.name(), start.elapsed());
            }
            outcomes.lock().unwrap().insert(case.name().to_owned(), outcome);
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).div_ceil(share().1) {
            scope.spawn(work);
        }
    });
    Report { path: path.into(), outcomes: outcomes.into_inner().unwrap(), elapsed: start.elapsed() }
}

impl Report {
    pub fn failed(&self) -> impl Iterator<Item = (&String, &Outcome)> {
        self.outcomes.iter().filter(|(_, outcome)| !outcome.failures.is_empty())
    }

    /// Prints the report, and panics if a case failed or there was none. One share of the cases may be empty.
    pub fn assert_passed(&self) {
        println!("{self}");
        let is_shared = share().1 > 1;
        assert!(is_shared || !self.outcomes.is_empty(), "{}: UNDIVIDED_CASES matches no case", self.path);
        let failed = self.failed().count();
        assert!(failed == 0, "{}: {failed} cases failed; UNDIVIDED_CASES=name runs one alone", self.path);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (name, outcome) in self.failed() {
            writeln!(formatter, "FAILED {name}\n    {}", outcome.failures.join("\n    "))?;
        }

        let sound = || self.outcomes.iter().filter(|(_, outcome)| outcome.failures.is_empty());

        let mut nearest = |what: &str, figure: fn(&Outcome) -> f64| {
            let worst = sound().max_by(|one, other| figure(one.1).total_cmp(&figure(other.1)));
            worst.map_or(Ok(()), |(name, outcome)| {
                writeln!(formatter, "largest {what}: {:.2} in {name}", figure(outcome))
            })
        };
        nearest("share of the allowed error", |outcome| outcome.allowance_used)?;
        nearest("RMS ratio", |outcome| outcome.rms_ratio)?;
        let failed = self.failed().count();
        let (path, passed) = (&self.path, self.outcomes.len() - failed);
        write!(formatter, "{path}: {passed} passed, {failed} failed, in {:.1?}", self.elapsed)
    }
}

#[test]
fn the_filter_keeps_and_drops_by_name() {
    assert!(is_kept("feature/window", ""));
    assert!(is_kept("feature/window", "mask,window"));
    assert!(!is_kept("feature/window", "mask"));
    assert!(!is_kept("feature/window", "feature,-window"));
    assert!(is_kept("feature/window", "-mask"));
}
