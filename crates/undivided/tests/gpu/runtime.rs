//! The runtime alone, with a kernel that writes down its arguments.

use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys;
use undivided_core::{ErrorKind, Result};
use undivided_cuda::plan::Chip;
use undivided_cuda::runtime::{Buffer, Gpu, Graph, OwnedStream, Stream, StreamScratch};
use undivided_ptx::launch::{Address, Argument, Kernel, Launch, Plan, SCRATCH_ALIGNMENT};

const ECHO: &str = "
.version 8.4
.target sm_80
.address_size 64
.visible .entry echo(.param .b64 to, .param .b32 a, .param .b64 b, .param .b32 c, .param .b64 scratch, .param .b64 flags)
{
    .reg .b64 %to, %wide;
    ld.param.b64 %to, [to];
    ld.param.u32 %wide, [a];       st.global.b64 [%to], %wide;
    ld.param.b64 %wide, [b];       st.global.b64 [%to + 8], %wide;
    ld.param.u32 %wide, [c];       st.global.b64 [%to + 16], %wide;
    ld.param.b64 %wide, [scratch]; st.global.b64 [%to + 24], %wide;
    ld.param.b64 %wide, [flags];   st.global.b64 [%to + 32], %wide;
    ret;
}";

struct Echo(Buffer);

impl Echo {
    fn new(gpu: &'static Gpu) -> Self {
        Self(Buffer::lasting(gpu, 40).unwrap())
    }

    fn launch(&self, stream: Stream, text: &str, wants_flags: bool, scratch_bytes: usize) -> Result<()> {
        let plan = |chip: &Chip, free: bool| {
            // Only Hopper's kernels use programmatic dependent launch.
            let pdl = chip.capability == (9, 0);
            let text = match pdl {
                true => text.replace("sm_80", "sm_90a").replacen("ld.param", "griddepcontrol.wait; ld.param", 1),
                false => text.into(),
            };
            let uses_flags = free && wants_flags;
            let launch = Launch {
                kernel: Kernel { name: "echo".into(), text, threads: 32, shared_bytes: chip.shared_bytes },
                blocks: 1,
                arguments: vec![
                    Argument::Pointer(Address::Absolute(self.0.address())),
                    Argument::I32(7),
                    Argument::I64(-2),
                    Argument::F32(1.5),
                    Argument::Pointer(Address::Scratch(16)),
                    Argument::Pointer(if uses_flags { Address::Flags(0) } else { Address::NULL }),
                ],
                pdl,
            };
            Ok(Plan { launches: vec![launch; 2], scratch_bytes, uses_flags })
        };
        // SAFETY: the kernel writes only our buffer.
        unsafe { stream.run(plan, &mut StreamScratch::default()) }
    }

    fn read(&self, stream: Stream) -> [u64; 5] {
        let mut bytes = [0; 40];
        // SAFETY: the buffer is that long.
        unsafe { stream.download(self.0.address(), &mut bytes) }.unwrap();
        std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index]))
    }

    fn flags_of(&self, stream: Stream) -> u64 {
        self.launch(stream, ECHO, true, 0).unwrap();
        self.read(stream)[4]
    }

    fn flags_of_a_graph(&self, stream: Stream) -> (u64, Graph) {
        let mut graph = stream.capture(|| self.launch(stream, ECHO, true, 0)).unwrap();
        // SAFETY: our buffer outlives the wait.
        unsafe { graph.launch(stream) }.unwrap();
        (self.read(stream)[4], graph)
    }
}

#[test]
#[ignore = "needs a GPU"]
fn arguments_arrive_and_the_current_context_stays() {
    let gpu = crate::gpu();
    let (echo, stream) = (Echo::new(gpu), Stream::default_of(gpu));
    let start = stream.record().unwrap();
    echo.launch(stream, ECHO, false, 1000).unwrap();
    assert!(stream.record().unwrap().seconds_since(&start).unwrap() > 0.0);
    let [first, second, third, scratch, flags] = echo.read(stream);
    assert_eq!([first, second, third, flags], [7, -2i64 as u64, 1.5f32.to_bits().into(), 0]);
    assert!(scratch > 16 && scratch as usize % SCRATCH_ALIGNMENT == 16);
    let mut current = ptr::dangling_mut();
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { sys::cuCtxGetCurrent(&mut current) }, sys::CUresult::CUDA_SUCCESS);
    assert!(current.is_null());
}

#[test]
#[ignore = "needs a GPU"]
fn failures_are_errors_and_the_next_call_works() {
    let gpu = crate::gpu();
    let (echo, stream) = (Echo::new(gpu), Stream::default_of(gpu));
    let refused = echo.launch(stream, &ECHO.replace("ret;", "no_such_instruction;"), false, 0).unwrap_err();
    assert!(refused.to_string().contains("no_such_instruction"), "{refused}");
    for bytes in [usize::MAX, gpu.memory_bytes()] {
        assert_eq!(echo.launch(stream, ECHO, false, bytes).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    echo.launch(stream, ECHO, false, 1000).unwrap();
    assert_eq!(echo.read(stream)[0], 7);
}

#[test]
#[ignore = "needs a GPU"]
fn streams_and_graphs_have_flags_of_their_own_until_none_are_left() {
    let gpu = crate::gpu();
    let (echo, owned) = (Echo::new(gpu), OwnedStream::new(gpu).unwrap());
    let (stream, default) = (owned.stream(), Stream::default_of(gpu));
    let mut graphs = vec![echo.flags_of_a_graph(stream)];
    let own = [echo.flags_of(stream), echo.flags_of(default)];
    while graphs.last().is_some_and(|(flags, _)| *flags != 0) {
        assert!(graphs.len() < 5000, "the pool never ran out");
        graphs.push(echo.flags_of_a_graph(stream));
    }
    let distinct: HashSet<_> = graphs.iter().map(|(flags, _)| *flags).chain(own).collect();
    assert!(graphs.len() > 100 && distinct.len() == graphs.len() + own.len());
    assert_eq!([echo.flags_of(stream), echo.flags_of(default)], own);

    // A thread of the driver's gives the slots back.
    drop(graphs);
    let start = Instant::now();
    while echo.flags_of_a_graph(stream).0 == 0 {
        assert!(start.elapsed() < Duration::from_secs(10), "dead graphs kept their flags");
        thread::sleep(Duration::from_millis(10));
    }
}
