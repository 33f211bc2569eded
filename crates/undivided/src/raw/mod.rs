//! The front end: each operation as one function that checks its arguments, places its results and launches it.
//!
//! The safe API, the Python package, the lab and the candle adapter all enter here. They differ only in their
//! [`Caller`], which supplies the results' memory, the stream and the scratch.
//!
//! This module is internal. Its interface may change in any release.
//!
//! # Safety
//! Every view, a result's too, must be of memory on the device of the caller's stream, and stay valid until the
//! operation has run. A result must overlap neither itself nor any other tensor of the call.

mod attention;
mod experts;
mod fused;
mod layers;
mod norm;
mod quantized;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use undivided_core::View;
use undivided_cpu::Runner;
pub use undivided_cpu::{ExternalPool, ParallelFor, Workers};
pub use undivided_cuda::runtime::Scratch;
use undivided_cuda::runtime::{self, StreamScratch};

pub use self::attention::*;
pub use self::experts::*;
pub use self::fused::*;
pub use self::layers::*;
pub use self::norm::*;
pub use self::quantized::*;
use crate::device::{cpu_path, ensure_forced_path};
use crate::internal::panic_text;
use crate::storage::clear;
use crate::{Error, ErrorKind, Result, Stream, Tensor};

/// Whoever calls an operation.
pub trait Caller {
    /// Says where a result goes.
    type Place;
    /// What the operation returns for a result.
    type Tensor;
    /// Our errors and the caller's own.
    type Error: From<Error>;

    /// The memory for a result. A new tensor needs the type and the shape of the dense `layout`, and should have its
    /// strides. The operation checks the view, and writes all of it, except within [`warm_up`](crate::warm_up). So a new
    /// tensor goes through [`clear_if_warming_up`].
    fn place(&mut self, place: Self::Place, layout: &View) -> Result<(Self::Tensor, View), Self::Error>;

    /// Calls `work` with the stream, and with an allocator for a GPU's scratch.
    fn launch(&mut self, work: impl FnOnce(Stream, &mut dyn Scratch) -> Result<()> + Send) -> Result<(), Self::Error>;

    /// The caller's own threads, if it has some and the call runs on the CPU.
    fn thread_pool(&self) -> Result<Option<ExternalPool>, Self::Error> {
        Ok(None)
    }
}

/// A caller that has the memory for its results already.
pub struct Preallocated<'a> {
    /// Where the operation runs.
    pub stream: Stream,
    /// The CPU does not use it.
    pub scratch: &'a mut dyn Scratch,
    /// A GPU does not use it.
    pub thread_pool: Option<ExternalPool>,
}

impl Caller for Preallocated<'_> {
    type Place = View;
    type Tensor = ();
    type Error = Error;

    fn place(&mut self, place: View, _: &View) -> Result<((), View)> {
        Ok(((), place))
    }

    fn launch(&mut self, work: impl FnOnce(Stream, &mut dyn Scratch) -> Result<()> + Send) -> Result<()> {
        work(self.stream, self.scratch)
    }

    fn thread_pool(&self) -> Result<Option<ExternalPool>> {
        Ok(self.thread_pool)
    }
}

/// Runs an operation into given views, with scratch from the stream's pool.
pub(crate) fn preallocated<T>(stream: Stream, run: impl FnOnce(&mut Preallocated) -> Result<T>) -> Result<()> {
    run(&mut Preallocated { stream, scratch: &mut StreamScratch::default(), thread_pool: None }).map(drop)
}

/// A caller whose results are new [`Tensor`]s on a stream.
pub(crate) struct Allocating(pub Stream);

impl Caller for Allocating {
    type Place = ();
    type Tensor = Tensor;
    type Error = Error;

    fn place(&mut self, (): (), layout: &View) -> Result<(Tensor, View)> {
        let tensor = Tensor::unwritten(layout, self.0)?;
        let view = tensor.view().view;
        Ok((tensor, view))
    }

    fn launch(&mut self, work: impl FnOnce(Stream, &mut dyn Scratch) -> Result<()> + Send) -> Result<()> {
        work(self.0, &mut StreamScratch::default())
    }
}

/// Within [`warm_up`](crate::warm_up) no kernel writes a new tensor, so this fills it with zeros.
///
/// # Safety
/// `view` must be dense, and the caller's to write on that stream.
pub unsafe fn clear_if_warming_up<E: From<Error>>(
    view: &View,
    stream: impl FnOnce() -> Result<Stream, E>,
) -> Result<(), E> {
    if runtime::is_warming_up() {
        // SAFETY: this function's own contract.
        unsafe { clear(view, stream()?) }?;
    }
    Ok(())
}

/// What an operation gives to a [`Caller`].
pub type Outcome<C, T = <C as Caller>::Tensor> = Result<T, <C as Caller>::Error>;

/// [`Caller::place`] for a result that may not be wanted.
fn place_optional<C: Caller>(
    caller: &mut C,
    place: Option<C::Place>,
    layout: impl FnOnce() -> Result<View>,
) -> Outcome<C, (Option<C::Tensor>, Option<View>)> {
    Ok(place.map(|place| caller.place(place, &layout()?)).transpose()?.unzip())
}

/// Runs a checked problem on the device of the caller's stream.
fn launch<C: Caller>(
    caller: &mut C,
    on_cpu: impl FnOnce(Runner) -> Result<()> + Send,
    on_gpu: impl FnOnce(runtime::Stream, &mut dyn Scratch) -> Result<()> + Send,
) -> Outcome<C, ()> {
    let pool = caller.thread_pool()?;
    caller.launch(|stream, scratch| {
        let run = || match stream.on_gpu()? {
            None if runtime::is_warming_up() => Ok(()),
            None => on_cpu(Runner { pool, ..Runner::new(cpu_path()?) }),
            Some(stream) => ensure_forced_path(stream.gpu()).and_then(|()| on_gpu(stream, scratch)),
        };
        // The PTX builder asserts its rules. A variant that breaks one must not end the caller's process.
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let message = format!("a bug in undivided stopped the call: {}", panic_text(&*panic));
            Err(Error::new(ErrorKind::Device, message))
        })
    })
}
