//! The f64 and PTX evaluators on random programs, and derivatives against finite differences. `undivided-cpu` runs the
//! same programs on its vectors.

use undivided_cases::expr::{COLUMNS, DIAGONAL, FIRST_KEY, FIRST_QUERY, PARAMETERS, ROWS, Sample, leaf_value};
use undivided_expr::ptx::{Emitter, Value};
use undivided_expr::{Expr, Leaf, Op, Program, Step, exact};
use undivided_ptx::launch::{Address, Kernel, Launch, Plan};
use undivided_ptx::{F32, Parameter, Target, build, grid, parameters, when};
use undivided_sim::{Settings, Simulator};

const ELEMENTS: usize = ROWS * COLUMNS;

#[test]
fn f64_gives_the_plain_formulas() {
    let mut checked = 0;
    for seed in 0..300 {
        let (program, [first, second]) = Sample::pair(seed);
        let mut evaluator = exact::Evaluator::new(program, &PARAMETERS);
        let outputs: Vec<_> =
            (0..ELEMENTS).map(|at| evaluator.evaluate(|leaf| leaf_value(leaf, at / COLUMNS, at % COLUMNS))).collect();
        checked += first.check(seed, |row, column| outputs[row * COLUMNS + column].value);
        checked += second.check(seed, |row, column| outputs[row * COLUMNS + column].derivative);
    }
    assert!(checked > 400 * ELEMENTS, "only {checked} elements were checked");
}

#[test]
fn derivatives_match_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut nonzero = 0;
    for seed in 0..600 {
        let formula = Sample::random(seed).expr;
        let program = Program::with_derivative(formula, formula.derivative(1.0));
        let mut evaluator = exact::Evaluator::new(program, &PARAMETERS);
        for at in (0..ELEMENTS).step_by(13) {
            // The nudge moves the input off the grid of the other leaves, where comparisons have their boundaries.
            let [below, here, above] = [-STEP, 0.0, STEP].map(|step| {
                let moved = |leaf| if leaf == Leaf::Input(0) { 1e-4 + step } else { 0.0 };
                evaluator.evaluate(|leaf| leaf_value(leaf, at / COLUMNS, at % COLUMNS) + moved(leaf))
            });
            let (left, right) = ((here.value - below.value) / STEP, (above.value - here.value) / STEP);
            let (difference, tolerance) = ((left + right) / 2.0, 1e-4 * (1.0 + left.abs()));
            // At a kink or a pole the sides disagree. Where an inner value is not finite, the chain rule gives NaN.
            if here.value.abs() < 1e4 && (left - right).abs() < tolerance && !(here.derivative.is_nan() && left == 0.0)
            {
                let got = here.derivative;
                assert!((got - difference).abs() < tolerance, "seed {seed}: expected {difference}, got {got}");
                nonzero += usize::from(got != 0.0);
            }
        }
    }
    assert!(nonzero > 20_000, "only {nonzero} derivatives were not zero");
}

parameters! {
    struct Arguments => Parameters { tensors: Address, scalars: [f32; 16], first_key: i32, diagonal: i32 }
}

/// The inputs in the order of their tensors. The two outputs follow them.
const LOADED: [Leaf; 4] = [Leaf::Input(0), Leaf::Input(1), Leaf::PerScore(0), Leaf::PerHead(0)];

/// Each thread takes a row, with one emitter, as a kernel takes a fragment.
fn kernel(program: Program) -> Kernel {
    build::<Arguments>("evaluate", Target::Ampere, ROWS.next_multiple_of(32), |parameters, _| {
        let row = grid::thread();
        when(row.lt(ROWS), || {
            let place = |tensor: usize, column: usize| {
                parameters.tensors.index(row * COLUMNS + (tensor * ELEMENTS + column), 4)
            };
            let (query, of_head) = (row + FIRST_QUERY, place(3, 0).load::<F32>());
            let mut emitter = Emitter::new(program, &parameters.scalars, true);
            for column in 0..COLUMNS {
                let outputs = emitter.emit(|leaf| match leaf {
                    Leaf::Input(index) => place(index, column).load::<F32>().into(),
                    Leaf::PerScore(_) => place(2, column).load::<F32>().into(),
                    Leaf::PerHead(_) => of_head.into(),
                    Leaf::Query => query.into(),
                    Leaf::Key => Value::Int { base: parameters.first_key, offset: column as i32 },
                    Leaf::Diagonal => parameters.diagonal.into(),
                    _ => unreachable!("the samples have no {leaf:?}"),
                });
                place(4, column).store(outputs.value);
                place(5, column).store(outputs.derivative);
            }
        });
    })
}

#[test]
fn ptx_gives_the_plain_formulas() {
    let element = |leaf, at: usize| (leaf_value(leaf, at / COLUMNS, at % COLUMNS) as f32).to_le_bytes();
    let mut bytes: Vec<u8> =
        LOADED.iter().flat_map(|&leaf| (0..ELEMENTS).flat_map(move |at| element(leaf, at))).collect();
    bytes.resize(6 * 4 * ELEMENTS, 0);
    for seed in 0..200 {
        let (program, samples) = Sample::pair(seed);
        let mut simulator = Simulator::new(Settings { reports_races: false, ..Settings::default() });
        let (address, mut scalars) =
            (simulator.memory.allocate("tensors", bytes.clone()), program.scalars(&PARAMETERS));
        let arguments = Arguments {
            tensors: Address::Absolute(address),
            scalars: std::array::from_fn(|_| scalars.next().unwrap_or(0.0) as f32),
            first_key: FIRST_KEY,
            diagonal: DIAGONAL,
        };
        let launch = Launch { kernel: program, blocks: 1, arguments: arguments.to_arguments(), pdl: false };
        let plan = Plan { launches: vec![launch], scratch_bytes: 0, uses_flags: false };
        simulator.run(&plan, |&program| kernel(program)).unwrap();
        let (floats, _) = simulator.memory.contents(address).as_chunks::<4>();
        for (tensor, sample) in (4..).zip(samples) {
            sample.check(seed, |row, column| {
                f32::from_le_bytes(floats[tensor * ELEMENTS + row * COLUMNS + column]).into()
            });
        }
    }
}

#[test]
fn ptx_converts_a_rows_distances_once() {
    let [query, key, slope] = [Leaf::Query, Leaf::Key, Leaf::PerHead(0)].map(Expr::from);
    let text = kernel(Program::new(Expr::input(0) - query.distance(key) * slope.exp())).text;
    let counts = ["cvt.rn.f32.s32", "ex2.", "fma."].map(|instruction| text.matches(instruction).count());
    assert_eq!(counts, [1, 1, COLUMNS]);
}

#[test]
fn parameters_fold_and_cancel() {
    let ([scale, cap], x) = ([0, 1].map(Expr::parameter), Expr::input(0));
    let capped = (x * scale / cap).tanh() * cap;
    let program = Program::with_derivative(capped, capped.derivative(Expr::from(1.0) / scale));
    let ops: Vec<_> =
        program.steps.iter().filter_map(|step| if let Step::Op { op, .. } = step { Some(*op) } else { None }).collect();
    assert_eq!(ops, [Op::Mul, Op::Tanh, Op::Mul, Op::Neg, Op::MulAdd]);
    assert_eq!(program.scalars(&[3.0, 4.0]).collect::<Vec<_>>(), [0.75, 4.0]);
    assert_eq!(exact::Evaluator::new(program, &[0.0, 4.0]).evaluate(|_| 5.0).derivative, 1.0);
}

#[test]
fn equal_formulas_are_one_program() {
    let program = |factor: f64| Program::new((Expr::input(0) * factor).tanh());
    assert!(program(2.0) == program(2.0) && program(2.0) != program(3.0));
}

#[test]
#[should_panic(expected = "Add: expected operands [Float, Float], got [Float, Int]")]
fn types_must_match() {
    let _ = Expr::input(0) + Leaf::Query;
}
