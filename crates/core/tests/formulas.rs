//! The reference runs the same programs as the kernels, so here they are pinned to formulas that are written out.

use undivided_core::attention::{Call, Problem};
use undivided_core::matmul::Activation;
use undivided_core::{DType, View};
use undivided_expr::{Leaf, Outputs, exact};

const SCALE: f64 = 0.3;
const SOFTCAP: f64 = 2.5;
const SLOPE: f64 = 0.25;

/// The score of query 5 and key 11, where the diagonal is 2.
fn score([softcap, alibi]: [bool; 2], bias: Option<f64>, qk: f64) -> Outputs<f64> {
    let view = |shape: &[usize]| View::contiguous("it", 0, DType::F32, shape).unwrap();
    let [q, k, v] = [view(&[1, 16, 1, 8]); 3];
    let call = Call {
        scale: Some(SCALE),
        softcap: softcap.then_some(SOFTCAP),
        alibi: alibi.then(|| view(&[1])),
        bias: bias.map(|_| view(&[16, 16])),
        ..Call::new(q, k, v)
    };
    let problem = Problem::new(&call).unwrap();
    let score_mod = problem.score_mod();
    exact::Evaluator::new(score_mod.program, &score_mod.parameters()).evaluate(|leaf| match leaf {
        Leaf::Input(_) => qk,
        Leaf::Query => 5.0,
        Leaf::Key => 11.0,
        Leaf::Diagonal => 2.0,
        Leaf::PerHead(_) => SLOPE,
        Leaf::PerScore(_) => bias.unwrap(),
        _ => unreachable!("only a function reads {leaf:?}"),
    })
}

#[test]
fn scores_are_scaled_capped_and_biased_in_that_order() {
    for options @ [softcap, alibi] in [[false, false], [false, true], [true, false], [true, true]] {
        for (bias, qk) in [None, Some(-1.75)].into_iter().flat_map(|bias| [-40.0, -3.0, 0.0, 7.0].map(|qk| (bias, qk)))
        {
            let (scaled, got) = (SCALE * qk, score(options, bias, qk));
            let capped = if softcap { SOFTCAP * (scaled / SOFTCAP).tanh() } else { scaled };
            let value = capped + bias.unwrap_or(0.0) - if alibi { SLOPE * 4.0 } else { 0.0 };
            let derivative = if softcap { (scaled / SOFTCAP).cosh().powi(-2) } else { 1.0 };
            assert!((got.value - value).abs() < 1e-14 && (got.derivative - derivative).abs() < 1e-14, "{got:?}");
        }
        assert_eq!(score(options, Some(f64::NEG_INFINITY), f64::NAN).value, f64::NEG_INFINITY);
    }
}

fn plain(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        Activation::GeluTanh => {
            x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

#[test]
fn activations_and_their_derivatives_follow_their_definitions() {
    for activation in Activation::ALL {
        for x in (-400..400).map(|step| f64::from(step) / 32.0 + 0.01) {
            let difference = (plain(activation, x + 1e-6) - plain(activation, x - 1e-6)) / 2e-6;
            assert!((activation.apply(x) - plain(activation, x)).abs() < 1e-14, "{activation} at {x}");
            assert!((activation.slope(x) - difference).abs() < 1e-8, "{activation}'s derivative at {x}");
        }
        assert!(activation.apply(f64::NAN).is_nan(), "{activation}");
        assert_eq!([activation.apply(f64::INFINITY), activation.slope(f64::INFINITY)], [f64::INFINITY, 1.0]);
        assert!(activation.slope(f64::NEG_INFINITY).abs() < 1e-40, "{activation}");
    }
}
