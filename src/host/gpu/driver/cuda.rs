//! Asks CUDA which devices this process sees. This creates no context, so it uses no GPU memory.

use std::ffi::{c_int, c_uint};

use libloading::Library;

use crate::device::MAX_DEVICES;
use crate::host::gpu::messages::CudaAnswer;

pub(super) fn visible_devices() -> CudaAnswer {
    ask().unwrap_or_else(|answer| answer)
}

fn ask() -> Result<CudaAnswer, CudaAnswer> {
    let check = |result: c_int| if result == 0 { Ok(()) } else { Err(CudaAnswer::Failed(result)) };
    let absent = |_| CudaAnswer::NoLibrary;
    // SAFETY: the signatures are those of cuda.h, and each pointer leads to a local of the size that the
    // call writes. The library is never unloaded.
    unsafe {
        let cuda = Box::leak(Box::new(Library::new("libcuda.so.1").map_err(absent)?));
        let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").map_err(absent)?;
        let get_count = cuda.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount").map_err(absent)?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet").map_err(absent)?;
        // Only the second version gives a MIG slice's own UUID. Drivers before CUDA 11.4 lack it.
        let get_uuid = cuda
            .get::<unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid_v2")
            .or_else(|_| cuda.get(b"cuDeviceGetUuid"))
            .map_err(absent)?;

        let (mut count, mut uuids) = (0, Vec::new());
        check(init(0))?;
        check(get_count(&raw mut count))?;
        for ordinal in (0..count).take(MAX_DEVICES) {
            let (mut device, mut uuid) = (0, [0; 16]);
            check(get(&raw mut device, ordinal))?;
            check(get_uuid(&raw mut uuid, device))?;
            uuids.push(format!("{:032x}", u128::from_be_bytes(uuid)));
        }
        Ok(CudaAnswer::Sees(uuids))
    }
}
