//! Attention over a cache through the public interface.

use undivided::{Attention, Cache, DType, Device, ErrorKind, Layout, Rotary, Tensor, merge};

fn integers(values: &[i32], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape, Device::best()).unwrap()
}

fn wavy(shape: &[usize], seed: usize) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|at: usize| ((at * at + seed) as f32).sin()).collect();
    Tensor::from_slice(&values, shape, Device::best()).unwrap()
}

fn assert_close(found: &[f32], right: &[f32]) {
    assert_eq!(found.len(), right.len());
    assert!(found.iter().zip(right).all(|(found, right)| (found - right).abs() < 1e-5), "{found:?} is not {right:?}");
}

#[test]
fn decoding_over_pages_equals_one_causal_pass() {
    let (q, k, v) = (wavy(&[1, 11, 4, 16], 1), wavy(&[1, 11, 2, 16], 2), wavy(&[1, 11, 2, 16], 3));
    let [mut k_cache, mut v_cache] =
        [(); 2].map(|()| Tensor::zeros(DType::F32, &[5, 3, 2, 16], Device::best()).unwrap());
    let (attention, table, mut found) =
        (Attention::new().causal(true), integers(&[4, 0, 3, 1, -1], &[1, 5]), Vec::new());
    for (length, new) in [(0, 5), (5, 1), (6, 1), (7, 4)] {
        let ([q, k, v], lengths) = ([&q, &k, &v].map(|x| x.view().narrow(1, length, new).unwrap()), [length as i32]);
        let lengths = integers(&lengths, &[1]);
        let cache = Cache::appending(&mut k_cache, &mut v_cache, &lengths, k, v).pages(&table);
        found.extend(attention.forward_cached(q, cache).unwrap().to_vec::<f32>().unwrap());
    }
    assert_close(&found, &attention.forward(&q, &k, &v).unwrap().to_vec().unwrap());
}

#[test]
fn a_shared_prefix_merges_with_the_rest_in_either_layout() {
    let (q, latent) = (wavy(&[2, 4, 1, 24], 1), wavy(&[1, 1, 30, 24], 2));
    let (attention, rows) = (Attention::new().layout(Layout::Bhsd), integers(&[0, 0], &[2]));
    let over = |starts: [i32; 2], lengths: [i32; 2]| {
        let (starts, lengths) = (integers(&starts, &[2]), integers(&lengths, &[2]));
        attention.forward_cached_with_lse(&q, Cache::latent(&latent, 16, &lengths).rows(&rows).starts(&starts)).unwrap()
    };
    let (prefix, rest, whole) = (over([0, 0], [20, 20]), over([20, 20], [30, 20]), over([0, 0], [30, 20]));
    let (out, lse) = merge(&[prefix.0.view(), rest.0.view()], &[prefix.1.view(), rest.1.view()], Layout::Bhsd).unwrap();
    assert_eq!(out.shape(), [2, 4, 1, 16]);
    assert_close(&out.to_vec().unwrap(), &whole.0.to_vec().unwrap());
    assert_close(&lse.to_vec().unwrap(), &whole.1.to_vec().unwrap());
}

#[test]
fn a_quarter_turn_reaches_the_cache() {
    let floats = |values: &[f32], shape: &[usize]| Tensor::from_slice(values, shape, Device::best()).unwrap();
    let (cos, sin, new) =
        (floats(&[0.0; 2], &[1, 2]), floats(&[1.0; 2], &[1, 2]), floats(&[1.0, 2.0, 3.0, 4.0], &[1, 1, 4]));
    let (lengths, offsets) = (integers(&[0], &[1]), integers(&[0, 1], &[2]));
    for (interleaved, turned) in [(false, [-3.0, -4.0, 1.0, 2.0]), (true, [-2.0, 1.0, -4.0, 3.0])] {
        let (mut latent, mut out) = (floats(&[f32::NAN; 4], &[1, 1, 1, 4]), floats(&[f32::NAN; 2], &[1, 1, 2]));
        let rotary = Rotary::new(&cos, &sin).interleaved(interleaved);
        let cache = Cache::latent_appending(&mut latent, 2, &lengths, &new).rotary(rotary).packed(&offsets);
        Attention::new().forward_cached_into(&new, cache.batch_invariant(true), &mut out, None).unwrap();
        assert_eq!(latent.to_vec::<f32>().unwrap(), turned);
        assert_close(&out.to_vec().unwrap(), &turned[..2]);
    }
}

#[test]
fn options_without_a_meaning_are_refused() {
    let (x, lengths) = (wavy(&[1, 1, 1, 8], 0), integers(&[1], &[1]));
    let plain = Attention::new();
    for (attention, name) in [
        (plain.bias(&x), "bias"),
        (plain.dropout(0.5, 1), "dropout"),
        (plain.key_range(&lengths, &lengths), "key_range"),
    ] {
        let error = attention.forward_cached(&x, Cache::new(&x, &x, &lengths)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Value && error.to_string().starts_with(&format!("expected no {name} ")),
            "{error}"
        );
    }
}
