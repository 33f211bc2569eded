//! Seeded random programs, each with the values that every evaluator of `undivided-expr` must give on one small tile.
//!
//! Those values come from plain f64 formulas that run beside the builder, so they check its simplifications too. Each
//! carries a bound on what f32 arithmetic may lose on the way to it.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_expr::{Expr, Leaf, Program, Type};

pub const ROWS: usize = 40;
pub const COLUMNS: usize = 32;
pub const PARAMETERS: [f64; 2] = [1.5, -0.375];
pub const FIRST_QUERY: i32 = 3;
pub const FIRST_KEY: i32 = 9;
pub const DIAGONAL: i32 = -2;

/// What one operation may lose, over `1 + |result|`.
const ROUNDING: f64 = 4.0 * f32::EPSILON as f64;
/// Elements with a wider bound, over `1 + |value|`, lie near a pole or a comparison's boundary. They are not checked.
const WIDEST_BOUND: f64 = 1e-3;

/// A leaf's value at an element. Every one is exact in f32.
pub fn leaf_value(leaf: Leaf, row: usize, column: usize) -> f64 {
    let scattered = |salt: usize, at: usize| ((at * 7919 + salt * 1543) % 4099) as f64 / 512.0 - 4.0;
    match leaf {
        Leaf::Input(index) => scattered(index, row * COLUMNS + column),
        Leaf::PerScore(_) => scattered(2, column * ROWS + row),
        Leaf::PerHead(_) => scattered(3, row),
        Leaf::Query => f64::from(FIRST_QUERY) + row as f64,
        Leaf::Key => f64::from(FIRST_KEY) + column as f64,
        Leaf::Diagonal => DIAGONAL.into(),
        _ => unreachable!("the samples have no {leaf:?}"),
    }
}

#[derive(Clone, Copy)]
struct Bounded {
    value: f64,
    error: f64,
}

/// A formula and its value at each element, row by row.
#[derive(Clone)]
pub struct Sample {
    pub expr: Expr,
    values: Vec<Bounded>,
}

impl Sample {
    pub fn random(seed: u64) -> Self {
        Generator { random: SmallRng::seed_from_u64(seed), floats: Vec::new() }.float(4)
    }

    /// A program whose two outputs are those of two samples, which share leaves and sometimes more.
    pub fn pair(seed: u64) -> (Program, [Self; 2]) {
        let mut generator = Generator { random: SmallRng::seed_from_u64(seed), floats: Vec::new() };
        let samples = [generator.float(4), generator.float(3)];
        (Program::with_derivative(samples[0].expr, samples[1].expr), samples)
    }

    /// Panics if an element is wrong. Returns how many it checked.
    pub fn check(&self, seed: u64, got: impl Fn(usize, usize) -> f64) -> usize {
        let is_steady = |it: &Bounded| it.value.abs() < 1e30 && it.error <= WIDEST_BOUND * (1.0 + it.value.abs());
        let check = |(at, &Bounded { value, error }): (usize, &Bounded)| {
            let (got, program) = (got(at / COLUMNS, at % COLUMNS), self.expr);
            assert!(
                (got - value).abs() <= error,
                "seed {seed}, element {at}: expected {value:e} ± {error:e}, got {got:e} from {:?}",
                Program::new(program)
            );
        };
        self.values.iter().enumerate().filter(|(_, it)| is_steady(it)).map(check).count()
    }

    fn exact(expr: Expr, value: impl Fn(usize, usize) -> f64) -> Self {
        let element = |at| Bounded { value: value(at / COLUMNS, at % COLUMNS), error: 0.0 };
        Self { expr, values: (0..ROWS * COLUMNS).map(element).collect() }
    }

    /// `build` and `plain` are the same function. Errors propagate by trying each corner of the operands' bounds.
    fn of<const N: usize>(operands: [Self; N], build: fn([Expr; N]) -> Expr, plain: fn([f64; N]) -> f64) -> Self {
        let expr = build(operands.each_ref().map(|it| it.expr));
        let element = |at: usize| {
            let given = operands.each_ref().map(|it| it.values[at]);
            let value = plain(given.map(|it| it.value));
            let corner = |signs: usize| {
                let moved = |index: usize| given[index].error * if signs >> index & 1 == 1 { 1.0 } else { -1.0 };
                (plain(std::array::from_fn(|index| given[index].value + moved(index))) - value).abs()
            };
            let rounding = if expr.result() == Type::Float { ROUNDING * (1.0 + value.abs()) } else { 0.0 };
            let is_known = value.abs() < 1e30 && given.iter().all(|it| it.error < 0.5 * (1.0 + it.value.abs()));
            let error = (0..1 << N).map(corner).max_by(f64::total_cmp).filter(|_| is_known).unwrap_or(f64::INFINITY);
            Bounded { value, error: error + rounding }
        };
        Self { expr, values: (0..ROWS * COLUMNS).map(element).collect() }
    }
}

struct Generator {
    random: SmallRng,
    /// Earlier subexpressions, for reuse.
    floats: Vec<Sample>,
}

fn leaf(leaf: Leaf) -> Sample {
    Sample::exact(leaf.into(), |row, column| leaf_value(leaf, row, column))
}

impl Generator {
    fn float(&mut self, depth: usize) -> Sample {
        let (choice, below) = (self.random.random_range(if depth == 0 { 0..9 } else { 8..32 }), depth.max(1) - 1);
        let number = f64::from(self.random.random_range(-12..12)) / 4.0 + 0.125;
        let sample = match choice {
            0..3 => leaf(Leaf::Input(0)),
            3 => leaf(Leaf::Input(1)),
            4 => leaf(Leaf::PerHead(0)),
            5 => leaf(Leaf::PerScore(0)),
            6 => Sample::exact(number.into(), |_, _| number),
            7 => {
                let index = self.random.random_range(0..PARAMETERS.len());
                Sample::exact(Expr::parameter(index), |_, _| PARAMETERS[index])
            }
            8 if self.floats.is_empty() => leaf(Leaf::Input(0)),
            8 => self.floats[self.random.random_range(0..self.floats.len())].clone(),
            9..12 => Sample::of(self.floats(below), |[a, b]| a + b, |[a, b]| a + b),
            12..14 => Sample::of(self.floats(below), |[a, b]| a - b, |[a, b]| a - b),
            14..18 => Sample::of(self.floats(below), |[a, b]| a * b, |[a, b]| a * b),
            18 => Sample::of(self.floats(below), |[a, b]| a / b, |[a, b]| a / b),
            19 => Sample::of(self.floats(below), |[a]| -a, |[a]| -a),
            20 => Sample::of(self.floats(below), |[a]| a.abs(), |[a]| a.abs()),
            21 => Sample::of(self.floats(below), |[a]| a.exp(), |[a]| a.exp()),
            22 => Sample::of(self.floats(below), |[a]| a.ln(), |[a]| a.ln()),
            23 => Sample::of(self.floats(below), |[a]| a.tanh(), |[a]| a.tanh()),
            24 => Sample::of(self.floats(below), |[a]| a.sigmoid(), |[a]| 1.0 / (1.0 + (-a).exp())),
            25 => Sample::of(self.floats(below), |[a]| a.normal_cdf(), |[a]| (1.0 + libm::erf(a / 2f64.sqrt())) / 2.0),
            26 => Sample::of(self.floats(below), |[a, b]| a.at_most(b), |[a, b]| a.min(b)),
            27 => Sample::of(self.floats(below), |[a, b]| a.at_least(b), |[a, b]| a.max(b)),
            28 => Sample::of([self.int(2)], |[a]| a.to_float(), |[a]| a),
            29 => Sample::of([self.int(1), self.int(1)], |[a, b]| a.distance(b), |[a, b]| (a - b).abs()),
            _ => Sample::of(
                [self.condition(below), self.float(below), self.float(below)],
                |[condition, yes, no]| condition.select(yes, no),
                |[condition, yes, no]| if condition > 0.5 { yes } else { no },
            ),
        };
        self.floats.push(sample.clone());
        sample
    }

    fn floats<const N: usize>(&mut self, depth: usize) -> [Sample; N] {
        std::array::from_fn(|_| self.float(depth))
    }

    fn int(&mut self, depth: usize) -> Sample {
        let (number, below) = (self.random.random_range(-9..30), depth.max(1) - 1);
        match self.random.random_range(if depth == 0 { 0..6 } else { 3..11 }) {
            0 => leaf(Leaf::Diagonal),
            1 | 3 => leaf(Leaf::Query),
            2 | 4 => leaf(Leaf::Key),
            5 => Sample::exact(number.into(), |_, _| f64::from(number)),
            6 | 7 => Sample::of([self.int(below), self.int(below)], |[a, b]| a + b, |[a, b]| a + b),
            8 | 9 => Sample::of([self.int(below), self.int(below)], |[a, b]| a - b, |[a, b]| a - b),
            _ => Sample::of([self.int(below), self.int(below)], |[a, b]| a * b, |[a, b]| a * b),
        }
    }

    fn condition(&mut self, depth: usize) -> Sample {
        let (choice, below) = (self.random.random_range(0..if depth == 0 { 3 } else { 6 }), depth.max(1) - 1);
        let operands = match choice {
            3.. => [self.condition(below), self.condition(below)],
            _ if self.random.random() => [self.int(1), self.int(1)],
            _ => self.floats(below),
        };
        match choice {
            0 => Sample::of(operands, |[a, b]| a.lt(b), |[a, b]| (a < b).into()),
            1 => Sample::of(operands, |[a, b]| a.le(b), |[a, b]| (a <= b).into()),
            2 => Sample::of(operands, |[a, b]| a.equals(b), |[a, b]| (a == b).into()),
            3 => Sample::of(operands, |[a, b]| a & b, |[a, b]| a.min(b)),
            4 => Sample::of(operands, |[a, b]| a | b, |[a, b]| a.max(b)),
            _ => Sample::of(operands, |[a, _]| !a, |[a, _]| 1.0 - a),
        }
    }
}
