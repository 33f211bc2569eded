//! The public interface on the CPU: each option reaches the kernels, and no input reaches stray memory.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use undivided::{
    Attention, BlockMask, DType, Device, ErrorKind, Expr, Gradients, Layout, Result, Tensor, TensorView, TensorViewMut,
    Upstream, prepare_mask,
};

const SHAPE: [usize; 4] = [1, 4, 1, 1];

fn view<'a, T: undivided::Element>(elements: &'a [T], shape: &[usize]) -> TensorView<'a> {
    TensorView::from_slice(elements, shape).unwrap()
}

/// q = k = 0 and v[j] = j, so that an output row is the mean of the indices of the keys that it sees.
fn counting() -> (TensorView<'static>, TensorView<'static>) {
    (view(&[0f32; 4], &SHAPE), view(&[0f32, 1.0, 2.0, 3.0], &SHAPE))
}

fn means(attention: Attention) -> Vec<f32> {
    let (zeros, v) = counting();
    attention.forward(zeros, zeros, v).unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_near(found: &Tensor, expected: &[f32]) {
    let found = found.to_vec::<f32>().unwrap();
    let near =
        found.len() == expected.len() && found.iter().zip(expected).all(|(one, other)| (one - other).abs() < 1e-5);
    assert!(near, "{found:?} is not {expected:?}");
}

#[test]
fn options_choose_the_keys() {
    let (plain, mask) = (Attention::new(), view(&[true, false, false, true], &[4]));
    let last_three = view(&[false, true, true, true], &[4]);
    assert_eq!(means(plain), [1.5; 4]);
    assert_eq!(means(plain.causal(true).diagonal(-2)), [0.0, 0.0, 0.0, 0.5]);
    assert_eq!(means(plain.window(Some(0), Some(usize::MAX))), [1.5, 2.0, 2.5, 3.0]);
    assert_eq!(means(plain.key_range(view(&[2], &[1]), view(&[4], &[1]))), [2.5; 4]);
    assert_eq!(means(plain.mask(mask).causal(true)), [0.0, 0.0, 0.0, 1.5]);
    assert_eq!(means(plain.prepared_mask(&prepare_mask(last_three).unwrap())), [2.0; 4]);
    assert_eq!(means(plain.bias(view(&[0.0, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY], &[4]))), [0.5; 4]);
    assert_eq!(means(plain.alibi(view(&[1000f32], &[1]))), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(means(plain.sinks(view(&[0f32], &[1])).window(Some(0), Some(0))), [0.0, 0.5, 1.0, 1.5]);
    assert_eq!(means(plain.layout(Layout::Bhsd)), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(means(plain.dropout(0.5, 9)), means(plain.dropout_with_stored_seed(0.5, view(&[9i64], &[]))));
    assert_ne!(means(plain.dropout(0.5, 9)), means(plain.dropout(0.5, 10)));
}

#[test]
fn functions_and_block_masks_choose_the_keys() {
    let (plain, causal) = (Attention::new(), Expr::key().le(Expr::query()));
    assert_eq!(means(plain.mask_mod(&causal)), [0.0, 0.5, 1.0, 1.5]);
    // The first two queries have the first two keys as a partial block, and the last two as a full one.
    let blocks = BlockMask::new([2, 2], view(&[1, 0], &[1, 1, 2]), view(&[0; 4], &[1, 1, 2, 2]))
        .full(view(&[1, 1], &[1, 1, 2]), view(&[1, 0, 0, 0], &[1, 1, 2, 2]));
    let found = means(plain.mask_mod(&causal).block_mask(&blocks));
    assert!((found[0] - 5.0 / 3.0).abs() <= 2.0 * f32::EPSILON && found[1..] == [1.5, 0.5, 0.5], "{found:?}");
    let (zeros, v) = counting();
    let error = plain.mask_mod(&Expr::key()).forward(zeros, zeros, v).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Type, "{error}");
}

#[test]
fn a_learned_tensor_gets_its_gradient() -> Result<()> {
    let ((zeros, v), learned) = (counting(), [view(&[0f32; 2], &[2])]);
    let by_parity = Expr::score() + Expr::element(learned[0], [Expr::key() % 2]);
    let saved = Attention::new().score_mod(&by_parity).learned(&learned).forward_for_backward(zeros, zeros, v)?;
    // Each of four rows has dS = (j − 1.5) / 4.
    assert_near(&saved.backward(view(&[1f32; 4], &SHAPE))?.dcaptured[0], &[-1.0, 1.0]);
    Ok(())
}

#[test]
fn scores_are_scaled_and_then_capped() -> Result<()> {
    let one = view(&[1f32], &[1; 4]);
    assert_near(&Attention::new().scale(3.0).softcap(2.0).forward_with_lse(one, one, one)?.1, &[2.0 * 1.5f32.tanh()]);
    Ok(())
}

#[test]
fn packed_sequences_go_into_the_callers_memory() -> Result<()> {
    let (zeros, v) = (view(&[0f32; 4], &[4, 1, 1]), view(&[0f32, 1.0, 2.0, 3.0], &[4, 1, 1]));
    let (offsets, mut out, mut lse) = (view(&[0, 2, 3], &[3]), [f32::NAN; 4], [f32::NAN; 4]);
    let places = (TensorViewMut::from_slice(&mut out, &[4, 1, 1])?, TensorViewMut::from_slice(&mut lse, &[1, 4])?);
    Attention::new().packed(offsets, offsets).forward_into(zeros, zeros, v, places.0, Some(places.1))?;
    assert_eq!((out, &lse[2..]), ([0.5, 0.5, 2.0, 0.0], &[0.0, f32::NEG_INFINITY][..]));
    Ok(())
}

#[test]
fn both_ways_give_every_gradient() -> Result<()> {
    let ((zeros, v), ones) = (counting(), view(&[1f32; 4], &SHAPE));
    let (bias, sinks) = (view(&[0f32; 4], &[4]), view(&[0f32], &[1]));
    let attention = Attention::new().bias(bias).bias_gradient(true).sinks(sinks).deterministic(true);
    let saved = attention.forward_for_backward(zeros, ones, v)?;
    // Each weight is 1/5 and each output 6/5, so a score's gradient is (value − 6/5 + 1) / 5.
    let upstream = Upstream::with_lse(ones, view(&[1f32; 4], &[1, 1, 4]));
    let given = attention.backward(upstream, zeros, ones, v, saved.out(), saved.lse())?;
    for gradients in [saved.backward(upstream)?, given] {
        assert_near(&gradients.dq, &[1.04; 4]);
        assert_near(&gradients.dk, &[0.0; 4]);
        assert_near(&gradients.dv, &[0.8; 4]);
        assert_near(&gradients.dbias.unwrap(), &[-0.16, 0.64, 1.44, 2.24]);
        assert_near(&gradients.dsinks.unwrap(), &[-0.16]);
    }
    assert!(Attention::new().bias(bias).forward_for_backward(zeros, ones, v)?.backward(ones)?.dbias.is_none());
    Ok(())
}

#[test]
fn gradients_go_into_the_callers_memory() -> Result<()> {
    let ((zeros, v), ones) = (counting(), view(&[1f32; 4], &SHAPE));
    let attention = Attention::new().sinks(view(&[0f32], &[1]));
    let saved = attention.forward_for_backward(zeros, ones, v)?;
    let expected = saved.backward(ones)?;
    for from_lse in [false, true] {
        let (mut found, mut dsinks) = ([[f32::NAN; 4]; 3], Tensor::zeros(DType::F32, &[1], Device::Cpu)?);
        let [dq, dk, dv] = found.each_mut().map(|elements| TensorViewMut::from_slice(elements, &SHAPE));
        let mut places = Gradients::new(dq?, dk?, dv?);
        places.dsinks = Some(dsinks.view_mut());
        match from_lse {
            true => attention.backward_into(ones, zeros, ones, v, saved.out(), saved.lse(), places)?,
            false => saved.backward_into(ones, places)?,
        }
        for (expected, found) in [&expected.dq, &expected.dk, &expected.dv].into_iter().zip(&found) {
            assert_near(expected, found);
        }
        assert_near(expected.dsinks.as_ref().unwrap(), &dsinks.to_vec()?);
    }
    let [mut dq, mut dk, mut dv, mut dbias] = [(); 4].map(|()| Tensor::zeros(DType::F32, &SHAPE, Device::Cpu).unwrap());
    let mut places = Gradients::new(dq.view_mut(), dk.view_mut(), dv.view_mut());
    places.dbias = Some(dbias.view_mut());
    assert!(saved.backward_into(ones, places).unwrap_err().to_string().contains("expected bias"));
    Ok(())
}

#[test]
fn a_merge_and_a_softmax_gradient_go_into_the_callers_memory() -> Result<()> {
    let ((zeros, v), even) = (counting(), view(&[0f32; 4], &[1, 1, 4]));
    let (mut out, mut lse) = ([f32::NAN; 4], Tensor::zeros(DType::F32, &[1, 1, 4], Device::Cpu)?);
    let place = TensorViewMut::from_slice(&mut out, &SHAPE)?;
    undivided::merge_into(&[zeros, v], &[even, even], Layout::Bshd, place, &mut lse)?;
    assert_eq!(out, [0.0, 0.5, 1.0, 1.5]);
    assert_near(&lse, &[2f32.ln(); 4]);

    let (probabilities, place) = (view(&[0.25f32; 4], &SHAPE), TensorViewMut::from_slice(&mut out, &SHAPE)?);
    undivided::Softmax::new().dim(1).backward_into(v, probabilities, place)?;
    assert_eq!(out, [-0.375, -0.125, 0.125, 0.375]);
    Ok(())
}

#[test]
fn a_result_in_another_stride_order_is_read_in_index_order() -> Result<()> {
    let elements: Vec<f32> = (0..12u8).map(f32::from).collect();
    let x = view(&elements, &[1, 2, 3, 2]).transpose(1, 2)?;
    let out = Attention::new().window(Some(0), Some(0)).forward(x, x, x)?;
    assert_eq!(out.strides()[1..], x.strides()[1..]);
    assert_near(&out, &[0.0, 1.0, 6.0, 7.0, 2.0, 3.0, 8.0, 9.0, 4.0, 5.0, 10.0, 11.0]);
    Ok(())
}

#[test]
fn bad_input_is_an_error() {
    let (zeros, v) = counting();
    let message = |result: Result<TensorView>| result.unwrap_err().to_string();
    assert!(message(TensorView::from_slice(&[0f32; 3], &SHAPE)).contains("4 elements for shape [1, 4, 1, 1], got 3"));
    assert!(message(TensorView::from_slice(&[0f32], &[1; 5])).contains("5 axes"));
    assert!(message(v.narrow(1, 3, 2)).contains("expected a range within"));
    assert!(message(v.narrow(usize::MAX, 0, 0)).contains("expected a range within"));
    assert!(message(v.transpose(0, 4)).contains("got 0 and 4"));
    let short = Attention::new().forward(zeros, zeros, v.narrow(1, 1, 3).unwrap());
    assert!(short.unwrap_err().to_string().contains("v to have k's length 4, got 3"));
    let mut small = Tensor::zeros(DType::F32, &[1, 3, 1, 1], Device::Cpu).unwrap();
    assert!(Attention::new().forward_into(zeros, zeros, v, &mut small, None).unwrap_err().to_string().contains("out"));
    assert_eq!(small.to_vec::<i64>().unwrap_err().kind(), ErrorKind::Type);
    assert_eq!(Tensor::zeros(DType::F32, &[1 << 57], Device::Cpu).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn devices_parse_and_a_missing_one_says_why() {
    assert_eq!("cuda".parse(), Ok(Device::Cuda(0)));
    assert_eq!("cuda:3".parse::<Device>().unwrap().to_string(), "cuda:3");
    assert!("gpu".parse::<Device>().is_err());
    assert!(Device::best().path().is_ok());
    let missing = Tensor::zeros(DType::F16, &[1], Device::Cuda(999)).unwrap_err().to_string();
    assert!(["install NVIDIA driver", "cuda:999", "cuInit"].iter().any(|text| missing.contains(text)), "{missing}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn a_strided_view_is_accepted_just_if_it_stays_in_its_slice(
        offset in 0..40usize,
        shape in vec(1..4usize, 4),
        strides in vec(-9..10isize, 4),
    ) {
        let mut guarded = [f32::NAN; 300];
        guarded[130..162].fill(1.0);
        let places = shape.iter().zip(&strides).fold(vec![offset as isize], |places, (&extent, &stride)| {
            places.iter().flat_map(|place| (0..extent as isize).map(move |index| place + index * stride)).collect()
        });
        let made = TensorView::from_strided_slice(&guarded[130..162], offset, &shape, &strides);
        prop_assert_eq!(made.is_ok(), places.iter().all(|place| (0..32).contains(place)));
        if let Ok(x) = made {
            assert_near(&Attention::new().forward(x, x, x).unwrap(), &vec![1.0; places.len()]);
        }
    }
}
