//! Maps values to positions along an axis, and picks round ticks.

#[derive(Clone, Debug)]
pub struct Scale {
    ends: [f64; 2],
    logarithmic: bool,
    pub ticks: Vec<f64>,
}

/// 1, 2 or 5 times a power of ten, which cuts `span` into at most five parts or so.
fn round_step(span: f64) -> f64 {
    let power = 10f64.powf((span / 5.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|step| span / step <= 6.0).unwrap_or(10.0 * power)
}

impl Scale {
    /// From zero to a round number.
    pub fn from_zero(max: f64) -> Self {
        let step = round_step(max);
        let ticks: Vec<_> = (0..=(max / step).ceil() as usize).map(|at| at as f64 * step).collect();
        Self { ends: [0.0, ticks[ticks.len() - 1]], logarithmic: false, ticks }
    }

    /// Between powers of ten.
    pub fn decades(min: f64, max: f64) -> Self {
        let (first, last) = (min.log10().floor() as i32, max.log10().floor() as i32 + 1);
        let ticks = (first..=last).step_by((last - first) as usize / 7 + 1).map(|power| 10f64.powi(power)).collect();
        Self { ends: [10f64.powi(first), 10f64.powi(last)], logarithmic: true, ticks }
    }

    /// For sizes in rising order, of which the last is above the first. Logarithmic if they are spaced so.
    pub fn of_sizes(sizes: &[f64]) -> Self {
        let ends @ [min, max] = [sizes[0], sizes[sizes.len() - 1]];
        let logarithmic = min > 0.0 && max >= 8.0 * min && sizes[(sizes.len() - 1) / 2] < 0.3 * (min + max);
        let ticks = if sizes.len() <= 12 {
            sizes.to_vec()
        } else if logarithmic {
            (min.log2().ceil() as i32..=max.log2().floor() as i32).map(|power| 2f64.powi(power)).collect()
        } else {
            let step = round_step(max - min);
            (0..8).map(|at| ((min / step).ceil() + f64::from(at)) * step).filter(|&tick| tick <= max).collect()
        };
        Self { ends, logarithmic, ticks }
    }

    /// From 0 at the low end to 1 at the high one.
    pub fn fraction(&self, value: f64) -> f64 {
        let [low, high, value] =
            [self.ends[0], self.ends[1], value].map(|value| if self.logarithmic { value.ln() } else { value });
        (value - low) / (high - low)
    }
}

/// As short as a tick's label can be.
pub fn label(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e-3..1e7 => format!("{value:.4}").trim_end_matches('0').trim_end_matches('.').into(),
        _ => format!("{value:.2e}").replace(".00e", "e").replace("0e", "e"),
    }
}

#[test]
fn ticks_are_round_and_cover_the_values() {
    assert_eq!(Scale::from_zero(713.0).ticks, [0.0, 200.0, 400.0, 600.0, 800.0]);
    assert_eq!(Scale::decades(3.0, 400.0).ticks, [1.0, 10.0, 100.0, 1000.0]);
    assert!((Scale::of_sizes(&[64.0, 256.0, 1024.0]).fraction(256.0) - 0.5).abs() < 1e-12);
    assert_eq!(Scale::of_sizes(&[100.0, 200.0, 500.0]).fraction(200.0), 0.25);
    assert_eq!([1200.0, 0.25, 1e-5, 2.5e9].map(label), ["1200", "0.25", "1e-5", "2.5e9"]);
}
