//! Calls that the emulated GPU cannot honour. They exist so that a program gets an error, and not
//! a failure to load.

use softverbs_device::gpu::Code;

use super::{Status, guard, refuse};

export_cuda!(kernel:
    cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel cuModuleLoad cuModuleLoadData
    cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleGetFunction cuModuleGetGlobal_v2 cuModuleUnload
    cuLibraryLoadData cuGraphCreate cuGraphLaunch cuStreamBeginCapture_v2
);

export_cuda!(other:
    cuGetProcAddress cuGetProcAddress_v2 cuGetExportTable cuMemAllocManaged cuMemAllocAsync
    cuMemFreeAsync cuMemAllocPitch_v2 cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess
    cuMemAddressReserve cuMemAddressFree cuMemGetAllocationGranularity cuMemHostRegister_v2
    cuMemHostUnregister cuIpcGetEventHandle cuIpcOpenEventHandle cuEventElapsedTime
    cuDeviceGetUuid cuDeviceGetUuid_v2 cuPointerGetAttributes cuCtxEnablePeerAccess
);

extern "C" fn kernel() -> Status {
    let cause = "the emulated GPU runs no kernels";
    guard(|| {
        refuse(
            "a call for a kernel, a module or a graph",
            Code::NOT_SUPPORTED,
            cause,
        )
    })
}

extern "C" fn other() -> Status {
    let cause = "the stand-in has only the driver API's plain memory, streams, events and IPC";
    guard(|| refuse("a call of libcuda", Code::NOT_SUPPORTED, cause))
}
