//! Forward passes that allow 8 bits. The GPU's test backends take them at any size.

use undivided_core::DType;
use undivided_core::attention::{Causal, Layout};
use undivided_reference::Output;

use crate::{Case, Fill, Storage};

fn new(name: &str, shape: [usize; 4]) -> Case {
    Case { allows_8_bits: true, ..Case::new(format!("8_bit/{name}"), shape).forward_only() }
}

/// Each column of the keys gets a mean ten times their spread.
fn with_mean(case: Case) -> Case {
    let (keys, means) = (case.fills[1].clone(), Fill::normal(7, 10.0));
    case.with(|case| {
        case.fills[1] = Fill::by(move |at @ [.., head, column]| keys.at(at) + means.at([0, 0, head, column]))
    })
}

pub fn cases() -> Vec<Case> {
    let small = |name| new(name, [1, 300, 2, 128]);
    let padded = Some([vec![37, 0, 5], vec![290, 128, 5]]);
    let halves = |keys: usize| Fill::by(move |[_, key, ..]| if key < keys / 2 { 1.0 } else { 2.0 });
    let even = |name, keys| {
        let case = new(name, [1, 70, 1, 128]).lengths(70, keys).constant(0.0, 1.0);
        case.with(|case| case.fills[2] = halves(keys)).gives(Output::Out, Fill::all(1.5))
    };
    let changed = |name, which: usize, factor: fn(usize) -> f64| {
        let values = Fill::normal(which as u64, 1.0);
        new(name, [1, 130, 1, 128])
            .lengths(130, 500)
            .with(|case| case.fills[which] = Fill::by(move |at| values.at(at) * factor(at[1])))
    };
    let nan_in = |name, which: usize| {
        new(name, [1, 70, 2, 128])
            .with(|case| case.fills[which] = Fill::normal(5, 1.0).except(f64::NAN, |at| at[1..3] == [9, 1]))
    };
    vec![
        small("plain"),
        with_mean(Case { kv_heads: 1, ..small("keys with a mean") }).causal(),
        Case { dtype: DType::F16, layout: Layout::Bhsd, lse: false, window: [150, 20], ..small("window") },
        new("more queries than keys", [1, 300, 1, 128]).lengths(300, 90).causal(),
        Case { causal: Causal::TopLeft, ..new("unseen keys", [1, 100, 1, 128]).lengths(100, 300) }
            .with(|case| case.fills[1] = Fill::normal(1, 1.0).except(f64::NAN, |at| at[1] >= 100)),
        with_mean(Case { key_range: padded, ..new("padded", [3, 100, 1, 128]).lengths(100, 300) }),
        with_mean(new("packed", [1, 1, 1, 128]).packed(&[130, 0, 7, 64, 3], &[257, 40, 0, 128, 1]).causal()),
        Case { offsets: Some([vec![3, 70, 90], vec![130, 200, 290]]), ..new("gaps", [1, 300, 1, 128]) },
        Case {
            value_dim: 83,
            storages: [Storage::Misaligned; 4],
            result_storage: Storage::Misaligned,
            ..new("odd dims", [1, 150, 1, 100])
        },
        even("equal scores", 512),
        changed("rising keys", 1, |key| if key < 128 { 3.0 } else { 0.01 }).with(|case| case.scale = Some(0.2)),
        changed("rows of any size", 0, |query| [0.0, 1e-20, 1.0, 2.0][query % 4]),
        changed("tiny values", 2, |key| if key < 128 { 0.0 } else { 1e-20 }),
        changed("huge values", 2, |_| 1e20),
        nan_in("NaN in a query", 0),
        nan_in("NaN in a key", 1),
        nan_in("NaN in a value", 2),
        Case { repeats: 2, ..with_mean(new("many waves", [2, 4500, 12, 128])) },
        Case { kv_heads: 2, ..new("long and causal", [1, 9001, 8, 128]).causal() },
        new("long and packed", [1, 1, 4, 128]).packed(&[5000, 1, 3001], &[5000, 700, 4097]).causal(),
        even("2^17 keys", 1 << 17),
    ]
}
