//! The functions of `flodl.h`.

use std::ffi::{c_char, c_void};

use crate::types::*;

function_table! {
    /// The functions that every build has.
    Core, "flodl_" {
        fn error_free(error: *mut flodl_error);

        fn init() -> Status;
        fn op_find(name: *const c_char, length: usize, out: *mut *const flodl_op) -> Status;
        fn op_call(
            op: *const flodl_op,
            args: *const flodl_value,
            count: usize,
            receive: flodl_receiver,
            context: *mut c_void
        ) -> Status;
        fn op_call_kernel(
            op: *const flodl_op,
            args: *const flodl_value,
            count: usize,
            grad_enabled: bool,
            receive: flodl_receiver,
            context: *mut c_void
        ) -> Status;

        fn observe(observer: Option<flodl_observer>);
        fn answer_give(answer: *mut flodl_answer, results: *const flodl_value, count: usize) -> Status;

        fn store_new(
            host: *const c_char,
            port: u32,
            listener: i32,
            timeout: f64,
            out: *mut *mut flodl_store
        ) -> Status;
        fn store_free(store: *mut flodl_store);
        fn store_set(store: *mut flodl_store, key: *const c_char, value: *const c_char) -> Status;
        fn store_claim(store: *mut flodl_store, key: *const c_char, value: *const c_char) -> Status;
        fn store_get(
            store: *mut flodl_store,
            key: *const c_char,
            out: *mut c_char,
            room: usize,
            length: *mut usize
        ) -> Status;

        fn gloo_new(
            member: *const flodl_member,
            address: *const c_char,
            out: *mut *mut flodl_backend
        ) -> Status;
        fn backend_stop(backend: *mut flodl_backend, at_once: bool) -> Status;
        fn backend_has_failed(backend: *mut flodl_backend) -> bool;
        fn backend_free(backend: *mut flodl_backend);
        fn work_start(
            backend: *mut flodl_backend,
            collective: *const flodl_collective,
            out: *mut *mut flodl_work
        ) -> Status;
        fn work_wait(work: *mut flodl_work, seconds: f64, done: *mut bool) -> Status;
        fn work_free(work: *mut flodl_work);

        fn tensor_retain(tensor: *mut flodl_tensor);
        fn tensor_release(tensor: *mut flodl_tensor);
        fn tensor_describe(tensor: *mut flodl_tensor, out: *mut flodl_tensor_info);
        fn tensor_copy_from_host(tensor: *mut flodl_tensor, source: *const c_void) -> Status;
        fn tensor_copy_to_host(tensor: *mut flodl_tensor, destination: *mut c_void) -> Status;
        fn tensor_queue_copy(tensor: *mut flodl_tensor, host: *mut c_void, to_host: bool) -> Status;
        fn tensor_alias(tensor: *mut flodl_tensor, out: *mut *mut flodl_tensor) -> Status;
        fn tensor_set_data(tensor: *mut flodl_tensor, data: *mut flodl_tensor) -> Status;
        fn tensor_retain_weak(tensor: *mut flodl_tensor);
        fn tensor_release_weak(tensor: *mut flodl_tensor);
        fn tensor_upgrade(tensor: *mut flodl_tensor) -> *mut flodl_tensor;
        fn storage_retain_weak(tensor: *mut flodl_tensor) -> *mut flodl_storage;
        fn storage_release_weak(storage: *mut flodl_storage);
        fn storage_holders(storage: *mut flodl_storage) -> usize;
        fn storage_view(
            storage: *mut flodl_storage,
            form: *const flodl_form,
            out: *mut *mut flodl_tensor
        ) -> Status;
        fn storage_wrap(
            device: i32,
            address: usize,
            bytes: usize,
            owner: *mut flodl_tensor,
            out: *mut *mut flodl_tensor
        ) -> Status;
        fn storage_borrow(
            device: i32,
            address: usize,
            bytes: usize,
            context: *mut c_void,
            release: flodl_storage_release,
            out: *mut *mut flodl_tensor
        ) -> Status;
        fn placeholder_allocate(storage: *mut flodl_storage) -> Status;
        fn placeholder_poison(storage: *mut flodl_storage, message: *const c_char) -> Status;
        fn placeholder_resize(tensor: *mut flodl_tensor, form: *const flodl_form, bytes: usize) -> Status;

        fn tensor_map(file: i32, offset: u64, size: usize, out: *mut *mut flodl_tensor) -> Status;

        fn copy_bytes(to: *mut c_void, from: *const c_void, count: usize) -> Status;

        fn set_requires_grad(tensor: *mut flodl_tensor, required: bool) -> Status;
        fn is_leaf(tensor: *mut flodl_tensor, out: *mut bool) -> Status;
        fn view_base(tensor: *mut flodl_tensor) -> *mut flodl_tensor;
        fn grad(tensor: *mut flodl_tensor) -> *mut flodl_tensor;
        fn set_grad(tensor: *mut flodl_tensor, grad: *mut flodl_tensor) -> Status;
        fn note_write(tensor: *mut flodl_tensor) -> Status;
        fn retain_grad(tensor: *mut flodl_tensor) -> Status;
        fn backward(pass: *const flodl_pass) -> Status;
        fn differentiate(
            pass: *const flodl_pass,
            inputs: *const *mut flodl_tensor,
            count: usize,
            out: *mut *mut flodl_tensor
        ) -> Status;

        fn add_hook(tensor: *mut flodl_tensor, hook: *const flodl_closure, id: *mut u32) -> Status;
        fn set_arrival_hook(tensor: *mut flodl_tensor, hook: *const flodl_closure) -> Status;
        fn remove_hook(tensor: *mut flodl_tensor, id: u32) -> Status;
        fn next_node() -> u64;
        fn running_node() -> u64;
        fn hook_nodes(tensor: *mut flodl_tensor, first: u64, hook: *const flodl_closure) -> Status;
        fn record_function(
            inputs: flodl_tensors,
            outputs: flodl_tensors,
            saved: flodl_tensors,
            backward: *const flodl_closure,
            out: *mut *mut flodl_tensor
        ) -> Status;
        fn set_packer(packer: Option<flodl_packer>);

        fn switch(which: i32) -> bool;
        fn set_switch(which: i32, on: bool) -> Status;

        fn threads() -> i32;
        fn set_threads(count: i32) -> Status;
        fn work_alone();

        fn manual_seed(seed: u64) -> Status;
        fn generator_new(device: i32, seed: u64, out: *mut *mut flodl_generator) -> Status;
        fn generator_default(device: i32, out: *mut *mut flodl_generator) -> Status;
        fn generator_state(generator: *mut flodl_generator, out: *mut *mut flodl_tensor) -> Status;
        fn generator_set_state(generator: *mut flodl_generator, state: *mut flodl_tensor) -> Status;
        fn generator_retain(generator: *mut flodl_generator);
        fn generator_release(generator: *mut flodl_generator);

        fn range_begin(name: *const c_char, length: usize, out: *mut *mut flodl_range) -> Status;
        fn range_end(range: *mut flodl_range);
        fn profiler_mark(name: *const c_char, length: usize) -> Status;
        fn profiler_start(with_cuda: bool) -> Status;
        fn profiler_stop(receive: flodl_activity_receiver, context: *mut c_void) -> Status;
    }
}

function_table! {
    /// The functions that the `cuda` feature adds.
    Cuda, "flodl_cuda_" {
        fn versions(runtime: *mut i32, driver: *mut i32) -> Status;
        fn init(device_count: *mut i32) -> Status;
        fn current_device(out: *mut i32) -> Status;
        fn set_device(device: i32) -> Status;
        fn restore_device(device: i32) -> Status;
        fn synchronize(device: i32) -> Status;
        fn properties(
            device: i32,
            out: *mut flodl_properties,
            name: *mut c_char,
            capacity: usize
        ) -> Status;
        fn lasting_error() -> Status;

        fn event_new(device: i32, timed: bool, blocking: bool, out: *mut *mut flodl_event) -> Status;
        fn event_free(event: *mut flodl_event, device: i32);
        fn event_record(event: *mut flodl_event, device: i32, stream: *mut flodl_stream) -> Status;
        fn event_record_in_graph(event: *mut flodl_event, stream: *mut flodl_stream) -> Status;
        fn event_query(event: *mut flodl_event, device: i32, complete: *mut bool) -> Status;
        fn event_synchronize(event: *mut flodl_event, device: i32) -> Status;
        fn event_elapsed(start: *mut flodl_event, end: *mut flodl_event, device: i32, out: *mut f32) -> Status;

        fn stream_new(device: i32, high_priority: bool, out: *mut *mut flodl_stream) -> Status;
        fn stream_device(stream: *mut flodl_stream, out: *mut i32) -> Status;
        fn stream_current(device: i32, out: *mut *mut flodl_stream) -> Status;
        fn stream_set_current(device: i32, stream: *mut flodl_stream) -> Status;
        fn stream_query(device: i32, stream: *mut flodl_stream, complete: *mut bool) -> Status;
        fn stream_synchronize(device: i32, stream: *mut flodl_stream) -> Status;
        fn stream_wait(device: i32, stream: *mut flodl_stream, event: *mut flodl_event) -> Status;
        fn stream_stall(device: i32, stream: *mut flodl_stream, seconds: f64) -> Status;

        fn memory(device: i32, out: *mut flodl_memory) -> Status;
        fn reset_peak_memory(device: i32) -> Status;
        fn empty_cache() -> Status;
        fn device_of(address: usize, out: *mut i32) -> Status;
        fn watch_blocks(least_bytes: usize, watcher: flodl_block_watcher) -> Status;

        fn ipc_event_new(device: i32, handle: *mut c_void, out: *mut *mut flodl_event) -> Status;
        fn ipc_event_open(device: i32, handle: *const c_void, out: *mut *mut flodl_event) -> Status;
        fn ipc_memory_new(device: i32, bytes: usize, handle: *mut c_void, address: *mut usize) -> Status;
        fn ipc_memory_open(device: i32, handle: *const c_void, address: *mut usize, bytes: *mut usize) -> Status;
        fn ipc_memory_free(device: i32, address: usize, was_opened: bool);

        fn redirect_allocations(to: *const flodl_allocator);

        fn addresses_reserve(device: i32, bytes: usize, out: *mut usize) -> Status;
        fn addresses_free(device: i32, address: usize, bytes: usize) -> Status;
        fn addresses_map(device: i32, address: usize, bytes: usize) -> Status;
        fn addresses_mirror(
            device: i32,
            original: usize,
            original_bytes: usize,
            address: usize,
            bytes: usize
        ) -> Status;
        fn addresses_unmap(device: i32, address: usize, bytes: usize) -> Status;

        fn keep_for_stream(tensor: *mut flodl_tensor) -> Status;

        fn pinned_new(size: usize, out: *mut *mut c_void) -> Status;
        fn pinned_free(memory: *mut c_void);
        fn is_pinned(memory: *const c_void, out: *mut bool) -> Status;

        fn tensor_map(
            device: i32,
            address: usize,
            rank: usize,
            sizes: *const usize,
            strides: *const usize,
            rows: usize,
            columns: usize,
            out: *mut u64
        ) -> Status;
        fn kernel_load(
            device: i32,
            cubin: *const c_void,
            symbol: *const c_char,
            out: *mut flodl_kernel
        ) -> Status;
        fn kernel_occupancy(device: i32, kernel: i64, threads: usize, shared_bytes: usize, out: *mut i32) -> Status;

        fn nccl_new(member: *const flodl_member, out: *mut *mut flodl_backend) -> Status;

        fn graph_begin(
            generators: *const *mut flodl_generator,
            count: usize,
            is_trial: bool,
            out: *mut *mut flodl_graph
        ) -> Status;
        fn graph_end(graph: *mut flodl_graph) -> Status;
        fn graph_instantiate(graph: *mut flodl_graph) -> Status;
        fn graph_mark(graph: *mut flodl_graph) -> Status;
        fn graph_replay(
            graph: *mut flodl_graph,
            is_random: bool,
            events: *const *mut flodl_event
        ) -> Status;
        fn graph_free(graph: *mut flodl_graph);
        fn trial_begin() -> Status;
        fn trial_end() -> Status;

        fn avoid_cudnn_attention(on: bool);
    }
}
