//! Softmax and add through the public interface. The kernels' own cases are in `crates/cases`.

use undivided::{Algorithm, DType, Device, ErrorKind, Result, Softmax, Tensor, TensorView, TensorViewMut};

fn view<'a>(elements: &'a [f32], shape: &[usize]) -> TensorView<'a> {
    TensorView::from_slice(elements, shape).unwrap()
}

#[track_caller]
fn assert_near(found: Result<Tensor>, expected: &[f32]) {
    let found = found.unwrap().to_vec::<f32>().unwrap();
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6),
        "{found:?}"
    );
}

#[test]
fn options_reach_the_kernels() {
    let logits = [1f32, 3.0, 1.0, 1.0].map(f32::ln);
    let x = view(&logits, &[2, 2]);
    assert_near(undivided::softmax(x, -1), &[0.25, 0.75, 0.5, 0.5]);
    assert_near(undivided::softmax(x.transpose(0, 1).unwrap(), 0), &[0.25, 0.5, 0.75, 0.5]);
    assert_near(Softmax::new().dim(0).algorithm(Algorithm::Online).forward(x), &[0.5, 0.75, 0.5, 0.25]);
    assert_near(undivided::log_softmax(x, 1), &[0.25, 0.75, 0.5, 0.5].map(f32::ln));
    let out = undivided::log_softmax(x, 1).unwrap();
    assert_near(
        Softmax::new().log(true).backward(view(&[1.0, 0.0, 0.0, 2.0], &[2, 2]), &out),
        &[0.75, -0.75, -1.0, 1.0],
    );
}

#[test]
fn results_go_into_the_callers_memory() {
    let mut out = [f32::NAN; 2];
    Softmax::new().forward_into(view(&[7.0; 2], &[2]), TensorViewMut::from_slice(&mut out, &[2]).unwrap()).unwrap();
    assert_eq!(out, [0.5; 2]);
    let (x, y) = (view(&[1.0, 2.0], &[2]), view(&[10.0], &[]));
    undivided::add_into(x, y, TensorViewMut::from_slice(&mut out, &[2]).unwrap()).unwrap();
    assert_eq!(out, [11.0, 12.0]);
}

#[test]
fn the_gradient_of_add_has_the_operands_shape() {
    let numbers: Vec<f32> = (0..8).map(|number| number as f32).collect();
    let grad = view(&numbers, &[1, 2, 2, 2]);
    for (shape, sums) in [(&[][..], &[28.0][..]), (&[2, 1], &[10.0, 18.0]), (&[2, 2, 2], &numbers)] {
        let found = undivided::add_backward(grad, shape).unwrap();
        assert_eq!((found.shape(), &found.to_vec::<f32>().unwrap()[..]), (shape, sums));
    }
}

#[test]
fn bad_input_is_named() {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape, Device::Cpu).unwrap();
    let (x, mut short) = (zeros(DType::F32, &[2, 3]), zeros(DType::F32, &[2]));
    let errors = [
        (undivided::softmax(&x, isize::MIN).map(drop), ErrorKind::Value, "dim from -2 to 1 for shape [2, 3]"),
        (
            undivided::softmax(&zeros(DType::I32, &[2]), 0).map(drop),
            ErrorKind::Type,
            "x to be float16, bfloat16 or float32, got int32",
        ),
        (Softmax::new().forward_into(&x, &mut short), ErrorKind::Value, "out of shape [2, 3], got [2]"),
        (Softmax::new().backward(&short, &x).map(drop), ErrorKind::Value, "grad of shape [2, 3], got [2]"),
        (undivided::add(&x, &short).map(drop), ErrorKind::Value, "got shapes [2, 3] and [2]"),
        (
            undivided::add(&x, &zeros(DType::F16, &[3])).map(drop),
            ErrorKind::Type,
            "y to be float32 like x, got float16",
        ),
        (
            undivided::add_backward(&x, &[1, 2, 3]).map(drop),
            ErrorKind::Value,
            "broadcasts to grad's [2, 3], got [1, 2, 3]",
        ),
    ];
    for (result, kind, words) in errors {
        let error = result.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} lacks {words:?}");
    }
}
