//! Lanes, warps and blocks that work together.

use super::{Sample, copy_to_shared, dump_shared};

const THREADS: u32 = 96;

/// `body` leaves each thread's result in `%x`.
fn each_thread(body: &str, result: impl Fn(u32) -> u32) -> Sample {
    let store = "mad.wide.u32 %place, %thread, 4, %output; st.global.b32 [%place], %x;";
    Sample::new(body, THREADS, &format!("{body}\n{store}"), (0..THREADS).map(result).collect())
}

fn collectives() -> Vec<Sample> {
    let vote = |mode| format!("setp.lt.u32 %q, %thread, 40; vote.sync.{mode}.pred %p, %q, -1; selp.b32 %x, 1, 0, %p;");
    vec![
        each_thread("shfl.sync.idx.b32 %x, %thread, 37, 31, -1;", |thread| thread / 32 * 32 + 5),
        each_thread("shfl.sync.idx.b32 %x, %thread, 1, 0x1C1F, -1;", |thread| thread / 4 * 4 + 1),
        each_thread("shfl.sync.bfly.b32 %x, %thread, 6, 31, -1;", |thread| thread ^ 6),
        each_thread(
            "shfl.sync.up.b32 %x, %thread, 3, 0, -1;",
            |thread| if thread % 32 < 3 { thread } else { thread - 3 },
        ),
        each_thread("shfl.sync.down.b32 %x|%p, %thread, 3, 0x181F, -1; @!%p mov.b32 %x, 0;", |thread| {
            if thread % 8 < 5 { thread + 3 } else { 0 }
        }),
        each_thread(&vote("any"), |thread| (thread < 64).into()),
        each_thread(&vote("all"), |thread| (thread < 32).into()),
        each_thread("setp.lt.u32 %q, %thread, 40; vote.sync.ballot.b32 %x, %q, -1;", |thread| {
            [u32::MAX, 0xFF, 0][thread as usize / 32]
        }),
        each_thread("redux.sync.add.s32 %x, %thread, -1;", |thread| thread / 32 * 1024 + 496),
        each_thread("sub.s32 %a, 40, %thread; redux.sync.max.u32 %x, %a, -1;", |thread| {
            [40, u32::MAX, -24i32 as u32][thread as usize / 32]
        }),
        each_thread("elect.sync _|%p, -1; selp.b32 %x, 1, 0, %p;", |thread| (thread % 32 == 0).into()),
    ]
}

fn branches() -> Vec<Sample> {
    vec![
        each_thread(
            "mov.b32 %x, 0; and.b32 %a, %thread, 7;
            AGAIN: setp.eq.u32 %p, %a, 0; @%p bra DONE;
            add.s32 %x, %x, %a; sub.s32 %a, %a, 1; bra AGAIN;
            DONE: shfl.sync.bfly.b32 %x, %x, 1, 31, -1;",
            |thread| (0..=(thread ^ 1) % 8).sum(),
        ),
        // The rare side lies after the place where the lanes meet again.
        each_thread(
            "mov.b32 %a, 1; @%first bra RARE;
            JOIN: redux.sync.add.s32 %x, %a, -1; bra DONE;
            RARE: mov.b32 %a, 100; bra JOIN;
            DONE:",
            |thread| if thread < 32 { 131 } else { 32 },
        ),
    ]
}

fn barriers() -> Vec<Sample> {
    let publish = "mad.lo.s32 %a, %thread, 4, %shared; st.shared.b32 [%a+16], %thread;";
    vec![
        each_thread(&format!("{publish} bar.sync 0; ld.shared.v2.b32 {{%b, %x}}, [%shared+176];"), |_| 41),
        each_thread("setp.lt.u32 %q, %thread, 40; bar.red.popc.u32 %x, 0, %q;", |_| 40),
        // Each warp hands its values to the next.
        each_thread(
            &format!(
                "{publish} add.s32 %b, %warp, 1; mov.b32 %x, 0;
                setp.lt.u32 %p, %warp, 2; @%p bar.arrive %b, 64;
                setp.gt.u32 %p, %warp, 0; @%p bar.sync %warp, 64; @%p ld.shared.b32 %x, [%a+-112];"
            ),
            |thread| thread.saturating_sub(32),
        ),
        each_thread(
            &format!(
                "@%first mbarrier.init.shared::cta.b64 [%shared], {THREADS}; bar.sync 0;
                mbarrier.arrive.shared::cta.b64 _, [%shared];
                EVEN: mbarrier.try_wait.parity.shared::cta.b64 %p, [%shared], 0; @!%p bra EVEN;
                {publish} mbarrier.arrive.shared::cta.b64 _, [%shared];
                ODD: mbarrier.try_wait.parity.shared::cta.b64 %p, [%shared], 1; @!%p bra ODD;
                ld.shared.b32 %x, [%shared+396];"
            ),
            |_| 95,
        ),
        each_thread(
            "@%first st.shared.b32 [%shared], 0; bar.sync 0; red.shared.add.u32 [%shared], %thread; bar.sync 0;
            ld.shared.b32 %x, [%shared];",
            |_| (0..THREADS).sum(),
        ),
        // Each block waits for the one before it, and the last puts the flag back.
        Sample {
            blocks: 5,
            ..Sample::new(
                "blocks in a chain",
                32,
                "@!%first ret;
                WAIT: ld.acquire.gpu.global.b32 %a, [%flags]; setp.ne.u32 %p, %a, %block; @%p bra WAIT;
                ld.global.cg.b32 %x, [%output]; mad.lo.s32 %x, %x, 10, %block; st.global.b32 [%output], %x;
                add.s32 %a, %block, 1; rem.u32 %a, %a, 5; st.release.gpu.global.b32 [%flags], %a;",
                vec![1234],
            )
        },
    ]
}

/// The input's 16-bit elements count from 0, so element `64m + 8r + c` is in row `r`, column `c` of matrix `m`.
fn matrices(count: usize, transposed: bool) -> [Sample; 2] {
    let form = format!("sync.aligned.m8n8.x{count}{}.shared.b16", if transposed { ".trans" } else { "" });
    let registers = (0..count).map(|matrix| format!("%r{matrix}")).collect::<Vec<_>>().join(", ");
    let each = |line: fn(usize) -> String| (0..count).map(line).collect::<String>();
    let rows = "mad.lo.s32 %a, %thread, 16, %shared;";
    let load = format!(
        "{} bar.sync 0; {rows} ldmatrix.{form} {{{registers}}}, [%a]; mad.wide.u32 %place, %thread, 4, %output; {}",
        copy_to_shared(512),
        each(|matrix| format!("st.global.b32 [%place+{}], %r{matrix};", 128 * matrix))
    );
    let store = format!(
        "mad.wide.u32 %place, %thread, 4, %input; {} {rows} stmatrix.{form} [%a], {{{registers}}}; bar.sync 0;\n{}",
        each(|matrix| format!("ld.global.b32 %r{matrix}, [%place+{}];", 128 * matrix)),
        dump_shared(128 * count)
    );
    let element = |index: u32| if transposed { index / 64 * 64 + index % 8 * 8 + index / 8 % 8 } else { index };
    let expected: Vec<u32> =
        (0..32 * count as u32).map(|word| element(2 * word + 1) << 16 | element(2 * word)).collect();
    [("ldmatrix", load), ("stmatrix", store)].map(|(name, body)| Sample {
        input: (0..256).flat_map(u16::to_le_bytes).collect(),
        ..Sample::new(&format!("{name}.{form}"), 32, &body, expected.clone())
    })
}

pub fn samples() -> Vec<Sample> {
    let forms = [1, 2, 4].into_iter().flat_map(|count| [false, true].map(|transposed| matrices(count, transposed)));
    [collectives(), branches(), barriers(), forms.flatten().collect()].concat()
}
