//! CUDA's headers in kernels, structs, clusters, tensor maps, and what a kernel takes of a GPU.

use flodl::ErrorKind;
use flodl::cuda::{self, Fields, Grid, Kernel, TensorMap};
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, test_device, test_opts};

use crate::assert_fails;
use crate::trainee::assert_graphs;

const SOURCE: &str = include_str!("kernel_features.cu");
/// It keeps `N` values in registers, if it may.
const HUNGRY: &str =
    "template <int N> __global__ void __launch_bounds__(1024) hungry(volatile float* x) {
    __shared__ float room[256];
    float held[N];
    _Pragma(\"unroll\") for (int i = 0; i < N; ++i) held[i] = x[i];
    room[threadIdx.x % 256] = held[0];
    __syncthreads();
    _Pragma(\"unroll\") for (int i = 0; i < N; ++i) x[i] = held[i] * room[i];
}";

fn kernel(name: &str) -> Result<Kernel> {
    Kernel::new(SOURCE, name, test_device())
}

fn has_clusters() -> Result<bool> {
    Ok(cuda::properties(test_device())?.compute_capability >= (9, 0))
}

fn zeros(shape: &[usize], dtype: DType) -> Result<Tensor> {
    Tensor::zeros(shape, test_opts().dtype(dtype))
}

#[cfg(feature = "cuda")]
mod compiling {
    use super::*;
    use crate::child;

    #[test]
    fn the_headers_come_from_the_binary_into_an_empty_cache() -> Result<()> {
        if child::is_child() {
            return Kernel::builder(SOURCE, "move_box").check((9, 0));
        }
        let folder = tempfile::tempdir()?;
        child::passes(
            child::again().env("FLODL_CACHE_DIR", folder.path()).env("CUDA_HOME", folder.path()),
        );
        Ok(())
    }

    #[test]
    fn the_example_and_hoppers_own_instructions_compile() -> Result<()> {
        Kernel::builder(include_str!("../../examples/tensor_cores.cu"), "product<128, 128, 2, 4>")
            .check((9, 0))?;
        let fence = Kernel::builder(
            r#"__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }"#,
            "fence",
        );
        assert_fails(fence.check((9, 0)), ErrorKind::Compile, &["wgmma"]);
        fence.option("-arch=sm_90a").check((9, 0))
    }

    #[test]
    fn an_earlier_standard_and_the_integer_types_stay_as_they_were() -> Result<()> {
        let source = "#include <flodl.cuh>\n__global__ void old(float2 x, int64_t* y) { long* same = y; *same = x.x; }";
        Kernel::builder(source, "old").option("-std=c++17").check((9, 0))
    }

    #[test]
    fn registers_spills_and_shared_memory_are_reported() -> Result<()> {
        let [few, many] = ["hungry<4>", "hungry<200>"]
            .map(|name| Kernel::builder(HUNGRY, name).resources((9, 0)));
        let (few, many) = (few?, many?);
        assert!(
            few.registers < 32
                && (few.spilled_bytes, few.stack_bytes, few.shared_bytes) == (0, 0, 1024),
            "{few}"
        );
        assert!(
            many.registers <= 64 && many.spilled_bytes > 4 * (200 - 64) && many.stack_bytes > 0,
            "{many}"
        );
        Ok(())
    }
}

#[cuda_test]
fn tensor_cores_cub_pipelines_and_8_bit_floats_work() -> Result<()> {
    let [a, b] = [(); 2].map(|()| Tensor::randn(&[16, 16], test_opts().dtype(DType::F16)));
    let (a, b, c) = (a?, b?, zeros(&[16, 16], DType::F32)?);
    let (x, y) = (Tensor::randn(&[128], test_opts())?, zeros(&[128], DType::F32)?);
    // SAFETY: the tensors have the kernels' fixed sizes.
    unsafe {
        kernel("tile_product")?.launch(Grid::new([1], [32]), &[&a, &b, &c])?;
        kernel("scan")?.launch(Grid::new([1], [128]), &[&x, &y])?;
    }
    assert_close(&c, &a.to_dtype(DType::F32)?.matmul(&b.to_dtype(DType::F32)?)?);
    assert_close(&y, &x.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?.cumsum(0)?);
    Ok(())
}

#[cuda_test]
fn a_cooperative_grid_has_as_many_blocks_as_its_occupancy_allows() -> Result<()> {
    let kernel = kernel("across_grid")?;
    let occupancy = kernel.occupancy(Grid::new([1], [256]))?;
    let most = occupancy.blocks * cuda::properties(test_device())?.multiprocessors;
    let (total, seen) = (zeros(&[1], DType::I32)?, zeros(&[most + 1], DType::I64)?);
    // SAFETY: there is a place for each block.
    let launch = |blocks| unsafe {
        kernel.launch(Grid::new([blocks], [256]).cooperative(true), &[&total, &seen])
    };
    assert_fails(launch(most + 1), ErrorKind::Cuda, &["too many blocks"]);
    launch(most)?;
    assert_eq!(seen.to_vec::<i64>()?[..most], vec![most as i64 * 255 * 128; most]);

    let crowded = kernel.occupancy(Grid::new([1], [256]).shared_bytes(47 << 10))?;
    assert!(
        occupancy.share == 1.0 && crowded.share <= 0.5 && crowded.blocks > 0,
        "{occupancy}; {crowded}"
    );
    assert_eq!(Kernel::new(HUNGRY, "hungry<4>", test_device())?.resources()?.shared_bytes, 1024);
    Ok(())
}

#[cuda_test]
fn the_blocks_of_a_cluster_reach_each_others_shared_memory() -> Result<()> {
    for size in [2, 4, 16].into_iter().filter(|_| has_clusters().unwrap()) {
        let next = zeros(&[32], DType::I32)?;
        // SAFETY: there is a place for each block.
        unsafe {
            kernel("across_cluster")?.launch(Grid::new([32], [1]).cluster([size]), &[&next])
        }?;
        let size = size as i32;
        assert_eq!(
            next.to_vec::<i32>()?,
            Vec::from_iter((0..32).map(|at| at / size * size + (at + 1) % size))
        );
    }
    Ok(())
}

#[cuda_test]
fn a_struct_carries_numbers_and_tensors_also_in_a_replay() -> Result<()> {
    let mut step = CompiledStep::new();
    for _ in 0..6 {
        let x = Tensor::randn(&[30, 7], test_opts())?;
        let y = step.run([&x], |[x]| {
            let (x, y, line) = (x.exp()?, x.zeros_like()?, Fields(&[&2_f32, &0.5_f32]));
            let fields = Fields(&[&true, &line, &x, &30_usize, &7_usize, &y]);
            // SAFETY: both have that many elements.
            unsafe { kernel("affine")?.launch(Grid::over(210), &[&fields, &1_f32]) }.map(|()| y)
        })?;
        assert_close(&y, &((x.exp()? * -2)? + 0.5)?);
    }
    assert_graphs(&step, 1);
    Ok(())
}

#[cuda_test]
fn a_tensor_map_follows_its_tensor_also_in_a_replay() -> Result<()> {
    if !has_clusters()? {
        return Ok(());
    }
    let mut step = CompiledStep::new();
    for _ in 0..6 {
        let x = Tensor::randn(&[20, 64], test_opts())?;
        let y = step.run([&x], |[x]| {
            let (x, y) = (x.exp()?.narrow(1, 8, 40)?, zeros(&[8, 16], DType::F32)?);
            let (from, to) = (TensorMap::reading(&x, &[8, 16]), TensorMap::writing(&y, &[8, 16]));
            // SAFETY: the boxes have the kernel's size, and a map keeps a copy within its tensor.
            unsafe { kernel("move_box")?.launch(Grid::new([1], [1]), &[&from, &14, &4, &to]) }
                .map(|()| y)
        })?;
        let expected = Tensor::cat(
            &[x.exp()?.narrow(0, 14, 6)?.narrow(1, 12, 16)?, zeros(&[2, 16], DType::F32)?],
            0,
        )?;
        assert_close(&y, &expected);
    }
    assert_graphs(&step, 1);
    Ok(())
}
