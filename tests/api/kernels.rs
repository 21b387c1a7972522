//! Kernels from source.

use flodl::autograd::{Context, Function, gradcheck};
use flodl::cuda::{self, Argument, Grid, Kernel};
use flodl::prelude::*;
use flodl::profile::Trace;
use flodl::testing::{assert_close, cuda_test, test_device, test_opts};
use flodl::{ErrorKind, bf16, f16};

use crate::assert_fails;
use crate::stalling::{assert_all, filled, raced, stream, trample};
use crate::trainee::assert_graphs;

const SOURCE: &str = include_str!("kernels.cu");

fn kernel(name: &str) -> Result<Kernel> {
    Kernel::new(SOURCE, name, test_device())
}

fn scale_into(x: &Tensor, y: &Tensor, of: &str, factor: &dyn Argument) -> Result<()> {
    let (kernel, count) = (kernel(&format!("scale<{of}>"))?, x.numel().min(y.numel()));
    // SAFETY: both have that many elements.
    unsafe { kernel.launch(Grid::over(count), &[x, y, &count, factor]) }
}

fn scaled(x: &Tensor, of: &str, factor: &dyn Argument) -> Result<Tensor> {
    let y = x.zeros_like()?;
    scale_into(x, &y, of, factor).map(|()| y)
}

fn tripled(x: &Tensor) -> Result<Tensor> {
    scaled(x, "float", &3_f32)
}

#[test]
fn the_cpu_runs_no_kernel() {
    assert!(Kernel::new(SOURCE, "reverse", Device::Cpu).is_err());
}

#[cfg(not(feature = "cuda"))]
#[test]
fn without_cuda_there_is_no_compiler() {
    assert_fails(
        Kernel::builder(SOURCE, "reverse").check((9, 0)),
        ErrorKind::CudaUnavailable,
        &["cuda"],
    );
}

#[cfg(feature = "cuda")]
mod compiling {
    use std::fs;

    use super::*;
    use crate::child;

    #[test]
    fn these_kernels_and_the_examples_compile() -> Result<()> {
        let ours = ["scale<half>", "scale<nv_bfloat16>", "reverse", "last", "number"]
            .map(|name| (SOURCE, name));
        let example = ["swiglu<half, float>", "swiglu_backward<nv_bfloat16, float>"]
            .map(|name| (include_str!("../../examples/custom_kernel.cu"), name));
        ours.iter()
            .chain(&example)
            .try_for_each(|(source, name)| Kernel::builder(source, name).check((9, 0)))
    }

    #[test]
    fn a_mistake_gives_the_compilers_log() {
        let check = |source: &str, name| Kernel::builder(source, name).check((9, 0));
        let source = "__global__ void oops(float* x) {\n  *x = missing;\n}";
        assert_fails(
            check(source, "oops"),
            ErrorKind::Compile,
            &["(2)", "\"missing\" is undefined"],
        );
        assert_fails(check(SOURCE, "absent"), ErrorKind::Compile, &["absent"]);
        assert_fails(check("\0", "zero"), ErrorKind::InvalidArgument, &["zero byte"]);
        let unknown = Kernel::builder(SOURCE, "last").option("--nonsense").check((9, 0));
        assert_fails(unknown, ErrorKind::Compile, &["--nonsense"]);
    }

    #[test]
    fn the_disk_keeps_machine_code_and_damage_is_repaired() -> Result<()> {
        if child::is_child() {
            return Kernel::builder(SOURCE, "last").check((9, 0));
        }
        let folder = tempfile::tempdir()?;
        let compile = || -> Result<_> {
            child::passes(child::again().env("FLODL_CACHE_DIR", folder.path()));
            let [entry] =
                &Vec::from_iter(fs::read_dir(folder.path().join("kernels"))?.flatten())[..]
            else {
                panic!("expected one file")
            };
            Ok((entry.path(), entry.metadata()?.modified()?, fs::read(entry.path())?))
        };
        let first = compile()?;
        assert!(compile()? == first, "it was compiled again");
        let mut damaged = first.2.clone();
        *damaged.last_mut().unwrap() ^= 1;
        fs::write(&first.0, &damaged)?;
        assert!(compile()?.2 == first.2);
        Ok(())
    }
}

#[cuda_test]
fn each_float_type_works() -> Result<()> {
    let cases: [(_, _, &dyn Argument); 4] = [
        (DType::F16, "half", &f16::from_f32(3.0)),
        (DType::BF16, "nv_bfloat16", &bf16::from_f32(3.0)),
        (DType::F32, "float", &3_f32),
        (DType::F64, "double", &3_f64),
    ];
    for (dtype, name, factor) in cases {
        for count in [0, 1, 100_003] {
            let x = Tensor::randn(&[count], test_opts().dtype(dtype))?;
            assert_close(&scaled(&x, name, factor)?, &(x * 3)?);
        }
    }
    Ok(())
}

#[cuda_test]
fn a_wrong_argument_is_refused_before_the_launch() -> Result<()> {
    let x = Tensor::ones(&[4, 4], test_opts())?;
    assert_fails(
        scaled(&x, "float", &3_f64),
        ErrorKind::DType,
        &["scale<float>", "argument 4", "f64"],
    );
    assert_fails(tripled(&x.to(Device::Cpu)?), ErrorKind::Device, &["argument 1", "cpu"]);
    assert_fails(tripled(&x.transpose(0, 1)?), ErrorKind::Shape, &["not contiguous"]);
    assert_all(&tripled(&x)?.to_vec()?, 3);
    Ok(())
}

#[cuda_test]
fn grids_reach_two_axes_large_shared_memory_and_64_bits() -> Result<()> {
    let whole = |dtype, count| Tensor::arange(0, count, 1, test_opts().dtype(dtype));
    let (cells, row) = (whole(DType::I32, 33 * 17)?.zeros_like()?, whole(DType::F32, 15_000)?);
    let (found, count) = (whole(DType::I64, 1)?, (1_usize << 32) + 5);
    // SAFETY: each is given the size of its tensor, and `reverse` as much shared memory.
    unsafe {
        kernel("number")?
            .launch(Grid::tiling([33, 17], [16, 8]), &[&cells, &33, &17, &None::<Tensor>])?;
        let (reverse, block) = (kernel("reverse")?, Grid::new([1], [256]));
        reverse.launch(block.shared_bytes(60_000), &[&row, &15_000])?;
        let greedy = reverse.launch(block.shared_bytes(1 << 20), &[&row, &15_000]);
        assert_fails(greedy, ErrorKind::InvalidArgument, &["shared memory"]);
        kernel("last")?.launch(Grid::new([1024], [1024]), &[&found, &count])?;
    }
    assert_close(&cells, &whole(DType::I32, 33 * 17)?);
    assert_close(&row, &(14_999 - whole(DType::F32, 15_000)?)?);
    assert_eq!(found.item::<i64>()?, count as i64 - 1);
    Ok(())
}

#[cuda_test]
fn a_launch_goes_to_the_current_stream_which_keeps_its_tensors() -> Result<()> {
    let side = stream()?;
    raced(|stall, round| {
        let x = filled(round)?;
        let forked = side.fork(|| {
            let y = x.zeros_like()?;
            stall()?;
            scale_into(&x, &y, "float", &3_f32)?;
            y + 1
        })?;
        drop(x);
        trample()?;
        assert_all(&forked.join()?.to_vec()?, 3 * round + 1);
        Ok(())
    })
}

#[cuda_test]
fn the_race_check_knows_what_a_kernel_reads_and_writes() -> Result<()> {
    crate::race_check::checked(|side| {
        let (x, y) = (filled(1)?, filled(0)?);
        let forked = side.fork(|| scale_into(&x, &y, "float", &3_f32))?;
        x.exp()?;
        assert_fails(x.mul_(2), ErrorKind::StreamRace, &["launch"]);
        assert_fails(y.exp(), ErrorKind::StreamRace, &["launch"]);
        forked.join()?;
        assert_all(&y.to_vec()?, 3);
        Ok(())
    })
}

#[cuda_test]
fn a_trace_names_the_kernel() -> Result<()> {
    let x = tripled(&filled(1)?)?;
    let trace = Trace::record(test_device(), || tripled(&x))?;
    assert!(trace.kernels().iter().any(|row| row.name.contains("scale")), "{:?}", trace.kernels());
    Ok(())
}

struct Triple;

impl Function<1, 1> for Triple {
    fn forward(&mut self, [x]: [&Tensor; 1], _: &mut Context) -> Result<[Tensor; 1]> {
        Ok([scaled(x, "double", &3_f64)?])
    }

    fn backward(&self, [grad]: [&Tensor; 1], _: &Context) -> Result<[Option<Tensor>; 1]> {
        Ok([Some(scaled(&grad.contiguous()?, "double", &3_f64)?)])
    }
}

#[cuda_test]
fn a_function_of_kernels_has_a_gradient_and_is_replayed() -> Result<()> {
    let draw = || Tensor::randn(&[5], test_opts().dtype(DType::F64));
    let (weight, mut step) = (draw()?.with_grad()?, CompiledStep::new());
    gradcheck([&weight], |[x]| Triple.apply([x]))?;
    for _ in 0..10 {
        let x = draw()?;
        let slope = step.run([&x], |[x]| {
            let [y] = Triple.apply([&(x * &weight)?])?;
            Ok(flodl::autograd::grad(&y.sum(..)?, &[&weight], Default::default())?.remove(0))
        })?;
        assert_close(&slope, &(x * 3)?);
    }
    assert_graphs(&step, 1);
    cuda::synchronize(test_device())
}

#[cuda_test]
fn a_gradient_is_neither_dropped_nor_spoiled_in_silence() -> Result<()> {
    let (weight, x) = (filled(1)?.with_grad()?, filled(2)?);
    assert_fails(tripled(&weight), ErrorKind::Autograd, &["Function"]);
    let loss = (&weight * &x)?.sum(..)?;
    scale_into(&filled(1)?, &x, "float", &3_f32)?;
    assert_fails(loss.backward(), ErrorKind::Autograd, &[]);
    Ok(())
}
