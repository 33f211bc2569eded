//! A library that plays the driver of one H100. It has no memory and runs nothing, and says on standard output what it
//! is asked to compile, to launch and to fill.
#![allow(non_snake_case)]

use std::sync::atomic::{AtomicBool, Ordering};

static IS_CAPTURING: AtomicBool = AtomicBool::new(false);

macro_rules! functions {
    ($($name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[no_mangle]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            $body;
            0
        }
    )*};
}

functions! {
    cuInit() {}
    cuDriverGetVersion(version: *mut i32) { *version = 12080 }
    cuDeviceGetCount(count: *mut i32) { *count = 1 }
    cuDeviceGet() {}
    cuDeviceGetName() {}
    cuDeviceTotalMem_v2(bytes: *mut usize) { *bytes = 80 << 30 }
    cuDeviceGetAttribute(value: *mut i32, which: i32) {
        // SMs, L2, the capability's major number, and shared memory.
        *value = match which { 16 => 132, 38 => 50 << 20, 75 => 9, 97 => 227 << 10, _ => 0 }
    }
    cuDevicePrimaryCtxRetain(context: *mut usize) { *context = 8 }
    cuCtxGetCurrent(context: *mut usize) { *context = 8 }
    cuThreadExchangeStreamCaptureMode() {}

    cuMemHostAlloc(address: *mut *mut u64) { *address = vec![0; 2].leak().as_mut_ptr() }
    cuMemHostGetDevicePointer_v2() {}
    cuMemPoolCreate() {}
    cuMemPoolSetAttribute() {}
    cuMemAllocFromPoolAsync(address: *mut u64) { *address = 1 << 40 }
    cuMemFreeAsync() {}
    cuMemsetD8Async() { println!("driver: fill") }

    cuStreamGetCaptureInfo_v3(_: usize, status: *mut i32) { *status = IS_CAPTURING.load(Ordering::Relaxed).into() }
    cuStreamBeginCapture_v2() { IS_CAPTURING.store(true, Ordering::Relaxed) }
    cuStreamEndCapture() { IS_CAPTURING.store(false, Ordering::Relaxed) }

    cuModuleLoadDataEx() { println!("driver: compile") }
    cuModuleGetFunction() {}
    cuFuncSetAttribute() {}
    cuLaunchKernelEx() { println!("driver: launch") }
}
