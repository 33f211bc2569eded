//! Each function against plain attention in f64, made of candle's own operations and differentiated by candle.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use undivided_candle::*;

const CPU: &Device = &Device::Cpu;
const SCALE: f32 = 0.4;

fn normal(shape: &[usize], seed: u64) -> Tensor {
    let values = SmallRng::seed_from_u64(seed).sample_iter(StandardNormal).take(shape.iter().product());
    Tensor::from_vec(values.collect::<Vec<f32>>(), shape, CPU).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[derive(Clone, Copy, Default)]
struct Plain<'a> {
    window: (Option<usize>, Option<usize>),
    slopes: Option<&'a Tensor>,
    softcap: Option<f64>,
    prefixes: &'a [[i64; 2]],
}

impl Plain<'_> {
    /// One sequence, as (tokens, heads, dim).
    fn sequence(&self, [q, k, v]: [Tensor; 3]) -> Result<Tensor> {
        let ((queries, heads, _), keys) = (q.dims3()?, k.dim(0)?);
        let by_head = |tensor: Tensor| {
            let shared = Tensor::from_iter((0..heads).map(|head| (head * tensor.dims()[1] / heads) as u32), CPU)?;
            tensor.transpose(0, 1)?.contiguous()?.index_select(&shared, 0)
        };
        let for_pairs = |value: &dyn Fn(i64, i64) -> f64| {
            let own = |at: usize| (at / keys + keys) as i64 - queries as i64;
            Tensor::from_iter((0..queries * keys).map(|at| value(own(at), (at % keys) as i64)), CPU)?
                .reshape((1, queries, keys))
        };
        let mut scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(SCALE))?;
        if let Some(softcap) = self.softcap {
            scores = ((scores / softcap)?.tanh()? * softcap)?;
        }
        if let Some(slopes) = self.slopes {
            let distances = for_pairs(&|own, key| (own - key).abs() as f64)?;
            scores = (scores - slopes.to_dtype(DType::F64)?.reshape((heads, 1, 1))?.broadcast_mul(&distances)?)?;
        }
        let seen = for_pairs(&|own, key| {
            let near = |side: Option<usize>, distance: i64| side.is_none_or(|side| distance <= side as i64);
            let together = |&[start, end]: &[i64; 2]| start <= own.min(key) && own.max(key) < end;
            f64::from(
                near(self.window.0, own - key) && near(self.window.1, key - own) || self.prefixes.iter().any(together),
            )
        })?;
        // The scores are small. The tiny term makes a row that sees nothing 0.
        let weights = scores.exp()?.broadcast_mul(&seen)?;
        weights.broadcast_div(&(weights.sum_keepdim(D::Minus1)? + 1e-100)?)?.matmul(&by_head(v)?)?.transpose(0, 1)
    }

    fn batch(&self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let entries = (0..q.dim(0)?).map(|at| self.sequence([q.get(at)?, k.get(at)?, v.get(at)?]));
        Tensor::stack(&entries.collect::<Result<Vec<_>>>()?, 0)
    }

    fn packed(&self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let sequence = |at| self.sequence([part(q, QUERIES, at)?, part(k, KEYS, at)?, part(v, KEYS, at)?]);
        Tensor::cat(&(0..3).map(sequence).collect::<Result<Vec<_>>>()?, 0)
    }
}

const QUERIES: [u32; 4] = [0, 9, 10, 23];
const KEYS: [u32; 4] = [0, 5, 22, 35];

fn part(tensor: &Tensor, offsets: [u32; 4], at: usize) -> Result<Tensor> {
    tensor.narrow(0, offsets[at] as usize, (offsets[at + 1] - offsets[at]) as usize)
}

type Function<'a> = &'a dyn Fn([&Tensor; 3]) -> Result<Tensor>;

/// Compares the output and the three gradients, in every type.
#[track_caller]
fn agree(shapes: [&[usize]; 3], ours: Function, plain: Function) {
    let results = |function: Function, rounded_to: DType, dtype: DType| -> Result<_> {
        let drawn = |shape: &[usize], seed| normal(shape, seed).to_dtype(rounded_to)?.to_dtype(dtype);
        let [q, k, v] = [0, 1, 2].map(|at| Var::from_tensor(&drawn(shapes[at], at as u64).unwrap()).unwrap());
        let out = function([&q, &k, &v])?;
        assert_eq!(out.dtype(), dtype);
        let gradients = (&out * drawn(out.dims(), 3)?)?.sum_all()?.backward()?;
        let [dq, dk, dv] = [q, k, v].map(|input| gradients.get(&input).unwrap().clone());
        Ok([out, dq, dk, dv])
    };
    for (dtype, epsilon) in [(DType::F32, 1e-6), (DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        let pairs = results(ours, dtype, dtype).unwrap().into_iter().zip(results(plain, dtype, DType::F64).unwrap());
        for (name, (got, exact)) in ["out", "dq", "dk", "dv"].into_iter().zip(pairs) {
            assert_eq!(got.dims(), exact.dims());
            let largest = values(&exact).into_iter().map(f64::abs).fold(0.0, f64::max);
            for (got, exact) in values(&got).into_iter().zip(values(&exact)) {
                assert!((got - exact).abs() <= 2.0 * epsilon * largest, "{name} in {dtype:?}: {got} for {exact}");
            }
        }
    }
}

fn slopes() -> Tensor {
    Tensor::new(&[0.5f32, 0.25, 0.125, 0.0625], CPU).unwrap()
}

const CAUSAL: (Option<usize>, Option<usize>) = (None, Some(0));
const WINDOW: (Option<usize>, Option<usize>) = (Some(3), Some(1));

#[test]
fn batches_match_plain_attention() {
    let (slopes, (left, right)) = (slopes(), WINDOW);
    // More queries than keys leaves causal rows that see nothing.
    for (queries, keys) in [(7, 19), (11, 6)] {
        let check = |window, alibi: bool, softcap, ours: Function| {
            let plain = Plain { window, slopes: alibi.then_some(&slopes), softcap, prefixes: &[] };
            agree([&[2, queries, 4, 10], &[2, keys, 2, 10], &[2, keys, 2, 6]], ours, &|inputs| plain.batch(inputs));
        };
        check((None, None), false, None, &|[q, k, v]| flash_attn(q, k, v, SCALE, false));
        check(CAUSAL, false, None, &|[q, k, v]| flash_attn(q, k, v, SCALE, true));
        check(WINDOW, false, None, &|[q, k, v]| flash_attn_windowed(q, k, v, SCALE, left, right));
        check(CAUSAL, true, None, &|[q, k, v]| flash_attn_alibi(q, k, v, &slopes, SCALE, true));
        check(WINDOW, true, None, &|[q, k, v]| flash_attn_alibi_windowed(q, k, v, &slopes, SCALE, left, right));
        check(WINDOW, true, Some(1.5), &|[q, k, v]| {
            flash_attn_alibi_windowed_softcap(q, k, v, Some(&slopes), SCALE, left, right, 1.5)
        });
    }
}

#[test]
fn packed_sequences_match_plain_attention() {
    let (slopes, (left, right)) = (slopes(), WINDOW);
    let (queries, keys) = (&Tensor::new(&QUERIES, CPU).unwrap(), &Tensor::new(&KEYS.map(i64::from), CPU).unwrap());
    let check = |window, alibi: bool, softcap, ours: Function| {
        let plain = Plain { window, slopes: alibi.then_some(&slopes), softcap, prefixes: &[] };
        agree([&[23, 4, 8], &[35, 2, 8], &[35, 2, 8]], ours, &|inputs| plain.packed(inputs));
    };
    check((None, None), false, None, &|[q, k, v]| flash_attn_varlen(q, k, v, queries, keys, 13, 17, SCALE, false));
    check(CAUSAL, false, None, &|[q, k, v]| flash_attn_varlen(q, k, v, queries, keys, 13, 17, SCALE, true));
    check(WINDOW, false, None, &|[q, k, v]| {
        flash_attn_varlen_windowed(q, k, v, queries, keys, 13, 17, SCALE, left, right)
    });
    check(CAUSAL, true, None, &|[q, k, v]| {
        flash_attn_varlen_alibi(q, k, v, &slopes, queries, keys, 13, 17, SCALE, true)
    });
    check(WINDOW, true, None, &|[q, k, v]| {
        flash_attn_varlen_alibi_windowed(q, k, v, &slopes, queries, keys, 13, 17, SCALE, left, right)
    });
    check(WINDOW, true, Some(1.5), &|[q, k, v]| {
        flash_attn_varlen_alibi_windowed_softcap(q, k, v, Some(&slopes), queries, keys, 13, 17, SCALE, left, right, 1.5)
    });
}

/// Entries beyond a sequence's keys are never followed.
const PAGES: [[i64; 3]; 3] = [[4, -1, 9999], [0, 5, 2], [0, 3, -1]];

fn paged([q, k, v]: [&Tensor; 3], table: &[[i64; 3]; 3], prefixes: Option<&Tensor>) -> Result<Tensor> {
    let (queries, keys, table) = (Tensor::new(&QUERIES, CPU)?, Tensor::new(&KEYS, CPU)?, Tensor::new(table, CPU)?);
    let (left, right) = (Some(6), Some(0));
    flash_attn_varlen_paged_windowed(
        q,
        k,
        v,
        &queries,
        &keys,
        &table,
        prefixes,
        13,
        17,
        SCALE,
        left,
        right,
        8,
        Some(2.0),
    )
}

#[test]
fn a_paged_cache_matches_plain_attention() {
    const PREFIXES: [[[i64; 2]; 2]; 3] = [[[-2, 3], [0, 0]], [[0, 0], [7, 2]], [[1, 11], [12, 99]]];
    for prefixes in [None, Some(Tensor::new(&PREFIXES, CPU).unwrap())] {
        let sequence = |[q, k, v]: [&Tensor; 3], at: usize| {
            let length = (KEYS[at + 1] - KEYS[at]) as usize;
            let in_use = |cache: &Tensor| {
                let pages = PAGES[at][..length.div_ceil(8)].iter().map(|&page| cache.get(page as usize).unwrap());
                Tensor::cat(&pages.collect::<Vec<_>>(), 0)?.narrow(0, 0, length)
            };
            let prefixes: &[_] = if prefixes.is_some() { &PREFIXES[at] } else { &[] };
            let plain = Plain { window: (Some(6), Some(0)), slopes: None, softcap: Some(2.0), prefixes };
            plain.sequence([part(q, QUERIES, at)?, in_use(k)?, in_use(v)?])
        };
        agree(
            [&[23, 4, 8], &[6, 8, 2, 8], &[6, 8, 2, 8]],
            &|inputs| paged(inputs, &PAGES, prefixes.as_ref()),
            &|inputs| Tensor::cat(&[sequence(inputs, 0)?, sequence(inputs, 1)?, sequence(inputs, 2)?], 0),
        );
    }
}

#[test]
fn views_of_other_layouts_need_no_copy_by_the_caller() {
    let viewed = |[q, k, v]: [&Tensor; 3]| -> Result<_> {
        Ok([q.transpose(1, 2)?, k.narrow(1, 3, 9)?.narrow(3, 1, 8)?, v.broadcast_as((2, 9, 2, 8))?])
    };
    agree(
        [&[2, 4, 5, 8], &[2, 14, 2, 11], &[1, 9, 2, 8]],
        &|inputs| viewed(inputs).and_then(|[q, k, v]| flash_attn(&q, &k, &v, SCALE, true)),
        &|inputs| Plain { window: CAUSAL, ..Plain::default() }.batch(viewed(inputs)?.each_ref()),
    );
}

#[test]
fn huge_scores_keep_the_sum_of_each_row() -> Result<()> {
    let q = Tensor::full(131_072f32, (1, 4, 1, 64), CPU)?;
    let v = Var::from_tensor(&Tensor::arange(0f32, 4.0, CPU)?.reshape((1, 4, 1, 1))?)?;
    let out = flash_attn(&q, &q, &v, 0.125, false)?;
    assert_eq!(values(&out), [1.5; 4]);
    assert_eq!(values(out.sum_all()?.backward()?.get(&v).unwrap()), [1.0; 4]);
    Ok(())
}

#[test]
fn empty_inputs_give_empty_outputs_or_zeros() -> Result<()> {
    let (q, none) = (normal(&[1, 4, 1, 8], 0), normal(&[1, 0, 1, 8], 0));
    assert_eq!(values(&flash_attn(&q, &none, &none, SCALE, true)?), [0.0; 32]);
    assert_eq!(flash_attn(&none, &q, &q, SCALE, true)?.dims(), [1, 0, 1, 8]);

    let (cache, table) = (normal(&[2, 8, 1, 8], 0), Tensor::new(&[[0u32]], CPU)?);
    let (q, queries, keys) = (q.get(0)?, Tensor::new(&[0u32, 4], CPU)?, Tensor::new(&[0u32, 0], CPU)?);
    for prefixes in [None, Some(&Tensor::new(&[[[0i32, 2]]], CPU)?)] {
        let out = flash_attn_varlen_paged_windowed(
            &q, &cache, &cache, &queries, &keys, &table, prefixes, 4, 0, SCALE, None, None, 8, None,
        );
        assert_eq!(values(&out?), [0.0; 32]);
    }
    Ok(())
}

#[test]
fn bad_input_is_an_error_that_names_it() -> Result<()> {
    #[track_caller]
    fn fails(result: Result<Tensor>, wanted: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
    let (q, short) = (normal(&[1, 7, 4, 8], 0), normal(&[1, 4, 4, 8], 0));
    fails(flash_attn(&q, &short, &q, SCALE, false), "v to have k's length 4, got 7");
    fails(flash_attn(&q.to_dtype(DType::F64)?, &q, &q, SCALE, false), "expected q to be f16, bf16 or f32, got f64");
    fails(flash_attn(&q, &q.to_dtype(DType::F16)?, &q, SCALE, false), "k to be float32 like q, got float16");
    fails(flash_attn(&q.unsqueeze(0)?, &q, &q, SCALE, false), "q to have at most 4 axes, got 5");
    fails(flash_attn(&q, &q, &q, f32::NAN, false), "scale to be a finite float32, got NaN");
    fails(flash_attn_alibi(&q, &q, &q, &normal(&[3], 0), SCALE, false), "(batch, heads) = [1, 4], got [3]");

    let (tokens, good) = (q.get(0)?, Tensor::new(&[0u32, 3, 7], CPU)?);
    let packed = |offsets: Tensor| flash_attn_varlen(&tokens, &tokens, &tokens, &offsets, &good, 5, 4, SCALE, true);
    fails(packed(Tensor::new(&[0u32, 4, 3], CPU)?), "seqlens_q[2] between 4 and 2147483647, got 3");
    fails(packed(Tensor::new(&[0u32, 4, u32::MAX], CPU)?), "got 4294967295");
    fails(packed(Tensor::new(&[0u32, 4, 8], CPU)?), "seqlens_q[2] between 4 and the 7 tokens there are, got 8");
    fails(packed(Tensor::new(&[0u32, 1, 7], CPU)?), "max_seqlen_q = 5 tokens, got 6 in sequence 1");
    fails(packed(Tensor::new(&[0u32, 4], CPU)?), "seqlens_k, got 2 and 3");
    fails(packed(Tensor::new(&[0f32, 3.0, 7.0], CPU)?), "seqlens_q to be u32, i32 or i64, got f32");

    let (q, cache) = (normal(&[23, 4, 8], 0), normal(&[6, 8, 2, 8], 0));
    fails(
        paged([&q, &cache, &cache], &[[0, 0, 0], [0, 6, 0], [0, 0, 0]], None),
        "block_table[1][1] to be one of 6 pages, got 6",
    );
    fails(paged([&q, &cache, &cache.narrow(1, 0, 4)?], &PAGES, None), "got v [6, 4, 2, 8]");
    fails(paged([&q, &cache, &cache], &PAGES, Some(&Tensor::new(&[[[0i32, 1]]], CPU)?)), "of shape (3, ranges, 2)");
    Ok(())
}
