//! From a plan to launches on a stream.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr;

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Pattern};
use undivided_core::{Error, Result, ensure};
use undivided_ptx::launch::{Argument, Bases, FLAG_BYTES, Launch, MapElement, Plan, Swizzle, TensorMap};

use super::compile::Function;
use super::driver::call;
use super::flags::FlagPool;
use super::{KernelKey, Scratch, Stream, is_warming_up};
use crate::plan::Chip;

/// Arguments are staged on the stack, each with room for the largest kind.
const MAX_ARGUMENTS: usize = 384;
type Staged = MaybeUninit<sys::CUtensorMap>;

impl Stream {
    /// Launches what `plan` makes for the SMs that this stream has. It is told whether it may use flags, and asked again
    /// if none turn out to be free. Within [`warm_up`](super::warm_up) it only compiles the kernels.
    ///
    /// # Safety
    /// The arguments must fit the kernels, and the memory that those touch must be there for them in stream order.
    pub unsafe fn run<K: KernelKey>(
        self,
        plan: impl Fn(&Chip, bool) -> Result<Plan<K>>,
        scratch: &mut dyn Scratch,
    ) -> Result<()> {
        let entered = self.enter()?;
        let context = entered.context()?;
        context.faults.raise(self)?;
        let mut chosen = plan(context.chip(), true)?;
        let slot = if chosen.uses_flags { FlagPool::slot_for(self, context)? } else { None };
        if chosen.uses_flags && slot.is_none() {
            chosen = plan(context.chip(), false)?;
            ensure!(!chosen.uses_flags, Device, "the plan needs flags, and all are taken by streams and graphs");
        }
        let cache = K::cache(context);
        let functions = chosen.launches.iter().map(|launch| cache.function(&launch.kernel));
        let functions = functions.collect::<Result<Vec<_>>>()?;
        if is_warming_up() {
            let is_captured = self.capture_in_progress()?.is_some();
            ensure!(
                !is_captured,
                Value,
                "expected no graph capture within warm_up, got one: it would lack our kernels"
            );
            return Ok(());
        }
        let bases = Bases {
            scratch: if chosen.scratch_bytes > 0 { scratch.take(self, chosen.scratch_bytes)? } else { 0 },
            flags: slot.as_ref().map_or(0, |slot| slot.address),
        };
        let _guard = slot.as_ref().map(|slot| slot.launch_lock());
        for (launch, function) in chosen.launches.iter().zip(functions) {
            // SAFETY: the caller vouches for the launch.
            if let Err(error) = unsafe { self.launch(launch, function, bases) } {
                if let Some(slot) = &slot {
                    // SAFETY: the slot is ours, and half a plan may not have left it zero.
                    let _ = unsafe { self.fill(slot.address, 0, FLAG_BYTES) };
                }
                return Err(Error::new(error.kind(), format!("kernel {} was not launched: {error}", function.name)));
            }
        }
        Ok(())
    }

    unsafe fn launch<K>(self, launch: &Launch<K>, function: &Function, bases: Bases) -> Result<()> {
        let count = launch.arguments.len();
        ensure!(count <= MAX_ARGUMENTS, Device, "expected at most {MAX_ARGUMENTS} arguments, got {count}");
        let mut staged = [const { Staged::uninit() }; MAX_ARGUMENTS];
        let mut pointers = [const { MaybeUninit::<*mut c_void>::uninit() }; MAX_ARGUMENTS];
        for ((argument, place), pointer) in launch.arguments.iter().zip(&mut staged).zip(&mut pointers) {
            stage(argument, bases, place)?;
            pointer.write(place.as_mut_ptr().cast());
        }
        // SAFETY: zero is the attribute that is ignored.
        let mut pdl_attribute: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        pdl_attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        pdl_attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            hStream: self.handle().cast(),
            attrs: &mut pdl_attribute,
            numAttrs: launch.pdl.into(),
            ..function.config(launch.blocks)
        };
        // SAFETY: there is a staged argument for each parameter, and the driver copies them before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, function.handle.0, pointers.as_mut_ptr().cast(), ptr::null_mut())) }
    }
}

fn stage(argument: &Argument, bases: Bases, place: &mut Staged) -> Result<()> {
    let scalar = place.as_mut_ptr();
    // SAFETY: the place is larger and more aligned than any scalar.
    unsafe {
        match argument {
            Argument::I32(value) => scalar.cast::<i32>().write(*value),
            Argument::I64(value) => scalar.cast::<i64>().write(*value),
            Argument::F32(value) => scalar.cast::<f32>().write(*value),
            Argument::Pointer(address) => scalar.cast::<u64>().write(address.resolve(bases)),
            Argument::TensorMap(map) => encode(map, bases, place)?,
        }
    }
    Ok(())
}

fn encode(map: &TensorMap, bases: Bases, place: &mut Staged) -> Result<()> {
    let element = match map.element {
        MapElement::U8 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        MapElement::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        MapElement::Bf16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        MapElement::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    };
    let swizzle = match map.swizzle {
        Swizzle::None => Pattern::CU_TENSOR_MAP_SWIZZLE_NONE,
        Swizzle::Bytes32 => Pattern::CU_TENSOR_MAP_SWIZZLE_32B,
        Swizzle::Bytes64 => Pattern::CU_TENSOR_MAP_SWIZZLE_64B,
        Swizzle::Bytes128 => Pattern::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    // SAFETY: the arrays have the five axes that the driver allows at most, and it does not follow the address.
    let encoded = unsafe {
        call!(cuTensorMapEncodeTiled(
            place.as_mut_ptr(),
            element,
            map.rank as u32,
            ptr::without_provenance_mut(map.address.resolve(bases) as usize),
            map.extents.as_ptr(),
            map.strides.as_ptr(),
            map.box_extents.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    };
    encoded.map_err(|error| Error::new(error.kind(), format!("{error}, for {map:?}")))
}
