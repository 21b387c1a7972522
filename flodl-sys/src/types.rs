//! The constants and types of `flodl.h`, under their C names.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

header_types! {
    constants {
        FLODL_CPU = -1,

        FLODL_ERROR_OTHER = 0,
        FLODL_ERROR_INDEX = 1,
        FLODL_ERROR_VALUE = 2,
        FLODL_ERROR_TYPE = 3,
        FLODL_ERROR_NOT_IMPLEMENTED = 4,
        FLODL_ERROR_OUT_OF_MEMORY = 5,
        FLODL_ERROR_CUDA = 6,

        FLODL_VALUE_DEFAULT = 0,
        FLODL_VALUE_NONE = 1,
        FLODL_VALUE_BOOL = 2,
        FLODL_VALUE_INT = 3,
        FLODL_VALUE_SIZE = 4,
        FLODL_VALUE_FLOAT = 5,
        FLODL_VALUE_COMPLEX = 6,
        FLODL_VALUE_DEVICE = 7,
        FLODL_VALUE_TENSOR = 8,
        FLODL_VALUE_GENERATOR = 9,
        FLODL_VALUE_STRING = 10,
        FLODL_VALUE_INTS = 11,
        FLODL_VALUE_SIZES = 12,
        FLODL_VALUE_LIST = 13,
        FLODL_VALUE_OPAQUE = 14,

        FLODL_SWITCH_GRAD = 0,
        FLODL_SWITCH_INFERENCE = 1,
        FLODL_SWITCH_AUTOCAST = 2,
        FLODL_SWITCH_AUTOCAST_F16 = 3,
        FLODL_SWITCH_FP8 = 4,
        FLODL_SWITCH_DETERMINISTIC = 5,
        FLODL_SWITCH_CUDNN_BENCHMARK = 6,
        FLODL_SWITCH_MATMUL_TF32 = 7,
        FLODL_SWITCH_CUDNN_TF32 = 8,
        FLODL_SWITCH_FUSED_ATTENTION = 9,
        FLODL_SWITCH_COUNT = 10,

        FLODL_ACTIVITY_OP = 0,
        FLODL_ACTIVITY_RANGE = 1,
        FLODL_ACTIVITY_COPY = 3,
        FLODL_ACTIVITY_FILL = 4,
        FLODL_ACTIVITY_KERNEL = 5,
        FLODL_ACTIVITY_RUNTIME_CALL = 7,
        FLODL_ACTIVITY_DRIVER_CALL = 8,

        FLODL_ALL_REDUCE = 0,
        FLODL_BROADCAST = 1,
        FLODL_ALL_GATHER = 2,
        FLODL_REDUCE_SCATTER = 3,
        FLODL_BARRIER = 4,
        FLODL_ALL_TO_ALL = 5,

        FLODL_ARGUMENT_NUMBER = 0,
        FLODL_ARGUMENT_READ = 1,
        FLODL_ARGUMENT_WRITTEN = 2,
        FLODL_ARGUMENT_MORE = 4,
        FLODL_ARGUMENT_MAP = 8,
    }

    opaque {
        flodl_tensor,
        flodl_storage,
        flodl_generator,
        flodl_event,
        flodl_stream,
        flodl_range,
        flodl_answer,
        flodl_graph,
        flodl_store,
        flodl_backend,
        flodl_work,
    }

    struct flodl_member {
        store: *mut flodl_store,
        prefix: *const c_char,
        rank: i32,
        size: i32,
        timeout: f64,
    }

    struct flodl_collective {
        kind: i32,
        argument: i32,
        input: *mut flodl_tensor,
        output: *mut flodl_tensor,
    }

    struct flodl_error {
        kind: i32,
        cuda_code: i32,
        message: *mut c_char,
    }

    struct flodl_value {
        kind: i32,
        integer: i64,
        real: f64,
        imaginary: f64,
        pointer: *const c_void,
    }

    struct flodl_op {
        name: *const c_char,
        arguments: *const *const c_char,
        types: *const *const c_char,
        argument_count: usize,
        untouched: u64,
        writes: u64,
        statistics: u64,
        training: u64,
        non_blocking: u64,
        is_random: bool,
        reads_values: bool,
        is_view: bool,
    }

    struct flodl_tensor_info {
        sizes: *const i64,
        strides: *const i64,
        rank: usize,
        numel: i64,
        offset: i64,
        storage: *const flodl_storage,
        storage_data: *mut c_void,
        storage_bytes: usize,
        element_size: usize,
        dtype: i32,
        device: i32,
        holders: u32,
        version: u32,
        hook_changes: u32,
        requires_grad: bool,
        is_contiguous: bool,
        is_dense: bool,
        is_number: bool,
        is_conj: bool,
        is_neg: bool,
    }

    struct flodl_form {
        sizes: *const i64,
        strides: *const i64,
        rank: usize,
        offset: i64,
        dtype: i32,
        is_number: bool,
        is_conj: bool,
        is_neg: bool,
    }

    struct flodl_pass {
        root: *mut flodl_tensor,
        gradient: *mut flodl_tensor,
        retain_graph: bool,
        create_graph: bool,
    }

    struct flodl_closure {
        context: *mut c_void,
        call: flodl_closure_call,
        drop: flodl_closure_drop,
    }

    struct flodl_tensors {
        items: *const *mut flodl_tensor,
        count: usize,
    }

    struct flodl_activity {
        kind: i32,
        device: i32,
        name: *const c_char,
        track: i64,
        start_ns: u64,
        end_ns: u64,
        id: u64,
        op_id: u64,
    }

    struct flodl_properties {
        major: i32,
        minor: i32,
        multiprocessors: i32,
        threads_per_block: i32,
        threads_per_multiprocessor: i32,
        total_memory: usize,
        l2_cache: usize,
        shared_memory_per_block: usize,
        uuid_start: u64,
        uuid_end: u64,
    }

    struct flodl_kernel {
        handle: i64,
        most_threads: usize,
        most_shared_bytes: usize,
    }

    struct flodl_allocator {
        context: *mut c_void,
        allocate: flodl_allocate,
        release: flodl_release,
    }

    struct flodl_memory {
        allocated: usize,
        peak_allocated: usize,
        reserved: usize,
        peak_reserved: usize,
        free: usize,
        total: usize,
    }
}

/// What a function that can fail returns: null, or an error to free.
pub type Status = *mut flodl_error;

/// See `flodl.h`.
pub type flodl_receiver = unsafe extern "C" fn(*mut c_void, *const flodl_value, usize);

/// See `flodl.h`.
pub type flodl_observer =
    unsafe extern "C" fn(*const flodl_op, *mut flodl_answer, *const flodl_value, usize) -> bool;

/// See `flodl.h`.
pub type flodl_closure_call = unsafe extern "C" fn(
    *mut c_void,
    *const *mut flodl_tensor,
    usize,
    *mut *mut flodl_tensor,
    usize,
) -> bool;

/// See `flodl.h`.
pub type flodl_closure_drop = unsafe extern "C" fn(*mut c_void);

/// See `flodl.h`.
pub type flodl_packer = unsafe extern "C" fn(*mut flodl_tensor, *mut flodl_closure) -> bool;

/// See `flodl.h`.
pub type flodl_activity_receiver = unsafe extern "C" fn(*mut c_void, *const flodl_activity);

/// See `flodl.h`.
pub type flodl_allocate = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;

/// See `flodl.h`.
pub type flodl_release = unsafe extern "C" fn(*mut c_void, *mut c_void) -> bool;

/// See `flodl.h`.
pub type flodl_storage_release = unsafe extern "C" fn(*mut c_void);

/// See `flodl.h`.
pub type flodl_block_watcher = unsafe extern "C" fn(i32, usize, usize);
