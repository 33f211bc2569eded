//! Streams, and the events and graphs that measure them.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};
use undivided_core::Result;

use super::Gpu;
use super::driver::{self, Handle, call};

/// A stream, which someone else keeps alive.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    gpu: &'static Gpu,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    /// The legacy default stream: of the context that is current when it is used, or else of the primary one.
    pub fn default_of(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: Handle(null_mut()) }
    }

    /// # Safety
    /// `handle` must be a stream of `gpu` for as long as this, or a buffer made on it, is used.
    pub unsafe fn from_raw(gpu: &'static Gpu, handle: *mut c_void) -> Self {
        Self { gpu, handle: Handle(handle.cast()) }
    }

    pub fn gpu(self) -> &'static Gpu {
        self.gpu
    }

    pub fn handle(self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// Waits for the stream's work, and reports its faults.
    pub fn synchronize(self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }

    /// Unlike a handle, an id is never reused. Asking for it invalidates a capture on this stream.
    pub(super) fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { call!(cuStreamGetId(self.handle.0, &mut id)) }.map(|()| id)
    }

    /// The capture's id and its graph. Its context must be current.
    pub(super) fn capture_in_progress(self) -> Result<Option<(u64, sys::CUgraph)>> {
        let (mut status, mut id, mut graph) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        let (stream, nodes, edges, count) = (self.handle.0, null_mut(), null_mut(), null_mut());
        // SAFETY: the stream is alive, and the pointers are to locals or may be null.
        unsafe { call!(cuStreamGetCaptureInfo_v3(stream, &mut status, &mut id, &mut graph, nodes, edges, count)) }?;
        match status {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some((id, graph))),
            _ => Err(driver::failure("the graph capture", sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)),
        }
    }

    /// Records what `work` puts on this stream, without running it. The default stream cannot be captured.
    pub fn capture(self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _entered = self.enter()?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamBeginCapture_v2(self.handle.0, mode)) }?;
        let worked = work();
        // SAFETY: the pointers are to locals, and an executable does not need its graph.
        unsafe {
            let ended = call!(cuStreamEndCapture(self.handle.0, &mut graph));
            let made = worked.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                let _ = call!(cuGraphDestroy(graph));
            }
            made.map(|()| Graph { gpu: self.gpu, executable: Handle(executable) })
        }
    }

    /// An event that happens once the stream's work so far is done.
    pub fn record(self) -> Result<Event> {
        let _entered = self.enter()?;
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut handle, 0)) }?;
        let event = Event { gpu: self.gpu, handle: Handle(handle) };
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(handle, self.handle.0)) }.map(|()| event)
    }
}

/// A new stream, which does not wait for the default one.
#[derive(Debug)]
pub struct OwnedStream(Stream);

impl OwnedStream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let _entered = gpu.enter()?;
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self(Stream { gpu, handle: Handle(handle) }))
    }

    /// It, and buffers made on it, must not be used after `self` is dropped.
    pub fn stream(&self) -> Stream {
        self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work end first.
        let _ = self.0.enter().map(|_entered| unsafe { call!(cuStreamDestroy_v2(self.0.handle.0)) });
    }
}

/// A moment on a stream.
#[derive(Debug)]
pub struct Event {
    gpu: &'static Gpu,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// Waits for this event, and gives the GPU's time since an earlier one.
    pub fn seconds_since(&self, start: &Event) -> Result<f64> {
        let _entered = self.gpu.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a local.
        unsafe {
            call!(cuEventSynchronize(self.handle.0))?;
            call!(cuEventElapsedTime(&mut milliseconds, start.handle.0, self.handle.0))?;
        }
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = self.gpu.enter().map(|_entered| unsafe { call!(cuEventDestroy_v2(self.handle.0)) });
    }
}

/// Captured work.
#[derive(Debug)]
pub struct Graph {
    gpu: &'static Gpu,
    executable: Handle<sys::CUgraphExec_st>,
}

impl Graph {
    /// Puts the work on `stream`.
    ///
    /// # Safety
    /// The memory that the work touches must still be there for it.
    pub unsafe fn launch(&mut self, stream: Stream) -> Result<()> {
        let _entered = stream.enter()?;
        // SAFETY: the graph is alive, and the caller vouches for its memory.
        unsafe { call!(cuGraphLaunch(self.executable.0, stream.handle.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver lets its launches end first.
        let _ = self.gpu.enter().map(|_entered| unsafe { call!(cuGraphExecDestroy(self.executable.0)) });
    }
}
