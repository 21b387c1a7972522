//! Traces of a model, of other threads, and side by side.

use flodl::data::{Loader, from_fn};
use flodl::hooks::hookable;
use flodl::nn::{LayerNorm, Linear, cross_entropy};
use flodl::optim::AdamW;
use flodl::prelude::*;
use flodl::profile::{ActivityKind, KernelCost, Phase, Trace, span};
use flodl::testing::{cuda_test, test_device, test_opts};
use flodl::{ErrorKind, Worker, cuda};
use serial_test::serial;

use crate::assert_fails;
use crate::trainee::new_step;

#[derive(Module)]
struct Block {
    norm: LayerNorm,
    layer: Linear,
}

impl Block {
    const LINE: u32 = line!() + 4;

    #[hookable]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(&self.norm.forward(x)?)?.tanh()
    }
}

#[derive(Module)]
struct Net {
    blocks: Vec<Block>,
    head: Linear,
}

/// Two steps after five that were not traced.
fn traced(mut step: CompiledStep, rows: usize, width: usize) -> Result<Trace> {
    let block = |_| {
        Ok(Block {
            norm: LayerNorm::new(&[width])?,
            layer: Linear::builder(width, width).bias(false).build()?,
        })
    };
    let net =
        Net { blocks: (0..2).map(block).collect::<Result<_>>()?, head: Linear::new(width, 8)? };
    net.move_to(test_device())?;
    let (x, labels) = (
        Tensor::randn(&[rows, width], test_opts())?,
        Tensor::randint(0, 8, &[rows], test_device())?,
    );
    let mut optimizer = AdamW::new(net.parameters(), 1e-3)?;
    let mut take = |count| {
        (0..count).try_for_each(|_| {
            step.run([&x, &labels], |[x, labels]| {
                optimizer.zero_grad();
                let hidden = net.blocks.iter().try_fold(x.clone(), |x, block| block.forward(&x))?;
                cross_entropy(&net.head.forward(&hidden)?, labels)?.backward()?;
                optimizer.step()
            })
        })
    };
    take(5)?;
    let trace = Trace::of_model(&net, test_device(), || take(2))?;
    take(2)?;
    assert_eq!(step.eager_reasons(), [""; 0]);
    Ok(trace)
}

fn of<'a>(trace: &'a Trace, module: &'a str, phase: Phase) -> impl Iterator<Item = &'a KernelCost> {
    trace.costs().iter().filter(move |cost| {
        cost.origin.as_ref().is_some_and(|own| {
            (own.module.as_deref(), own.phase, own.is_after_module) == (Some(module), phase, false)
        })
    })
}

#[test]
#[serial]
fn each_kernel_has_its_module_its_line_and_its_costs() -> Result<()> {
    let (rows, width) = (48, 32);
    let trace = traced(new_step(), rows, width)?;
    let product =
        of(&trace, "blocks.1.layer", Phase::Forward).find(|cost| cost.operators == "mm").unwrap();
    assert_eq!(
        (product.calls, product.flops, product.bytes),
        (2, 2 * rows * width * width, 4 * (2 * rows + width) * width)
    );
    let location = product.origin.as_ref().unwrap().location;
    assert_eq!((location.file(), location.line()), (file!(), Block::LINE));
    let backward =
        of(&trace, "blocks.1.layer", Phase::Backward).filter(|cost| cost.operators == "mm");
    assert_eq!(
        backward.map(|cost| cost.calls * cost.flops).sum::<usize>(),
        4 * product.flops,
        "{trace}"
    );
    let norm = of(&trace, "blocks.0.norm", Phase::Forward).next().unwrap();
    assert!(
        (6..=10).contains(&(norm.flops / (rows * width))) && norm.bytes / (4 * rows * width) == 2,
        "{norm:?}"
    );

    let origins = Vec::from_iter(trace.costs().iter().filter_map(|cost| cost.origin.as_ref()));
    assert!(origins.iter().any(|own| own.phase == Phase::Update), "{trace}");
    assert!(
        trace.costs().is_sorted_by(|a, b| a.possible_saving() >= b.possible_saving())
            && origins.len() == trace.costs().len()
    );
    assert!(trace.activities().iter().all(|own| !own.name.starts_with("flodl::node")));

    let unfused = traced(new_step().fuse(false), rows, width)?;
    let loss = unfused.costs().iter().find(|cost| cost.operators == "nll_loss_forward").unwrap();
    let origin = loss.origin.as_ref().unwrap();
    assert_eq!((origin.module.as_deref(), origin.is_after_module), (Some("head"), true));
    Ok(())
}

#[test]
#[serial]
fn the_holders_of_memory_are_named_for_eager_and_compiled_steps() -> Result<()> {
    let (rows, width) = (512, 32);
    for step in [CompiledStep::new().enabled(false), new_step()] {
        let trace = traced(step, rows, width)?;
        let memory = trace.memory().unwrap();
        let bytes = |what: &str, module: &str| -> usize {
            let named = memory.holders.iter().filter(|own| {
                own.what == what
                    && own
                        .origin
                        .as_ref()
                        .and_then(|own| own.module.as_deref())
                        .is_some_and(|own| own.starts_with(module))
            });
            named.map(|own| own.bytes).sum()
        };
        assert_eq!(bytes("parameter", "blocks.*.layer"), 2 * 4 * width * width, "{trace}");
        assert_eq!(
            memory.holders.iter().find(|own| own.what == "optimizer state").unwrap().bytes
                / bytes("parameter", ""),
            2,
            "{trace}"
        );
        assert!(
            (4..=8).contains(&(bytes("intermediate result", "blocks.") / (4 * rows * width))),
            "{trace}"
        );
        let (highest, lowest) =
            (memory.curve.iter().max().unwrap(), memory.curve.iter().min().unwrap());
        assert!(*highest <= memory.peak() && 2 * lowest < *highest, "{memory:?}");

        let file = tempfile::NamedTempFile::new()?;
        trace.save_report(&file)?;
        let page = std::fs::read_to_string(&file)?;
        assert_eq!(page.matches("<svg").count(), 1 + usize::from(!trace.costs().is_empty()));
        assert!(!page.contains("NaN") && !page.contains("inf,"));
    }
    Ok(())
}

#[cuda_test]
fn the_peak_is_the_allocators_and_nearly_all_time_has_a_module() -> Result<()> {
    if crate::child::ran_alone() {
        return Ok(());
    }
    for step in [CompiledStep::new().enabled(false), CompiledStep::new()] {
        let trace = traced(step, 1 << 18, 1024)?;
        let share = trace.memory().unwrap().peak() as f64 / trace.peak_memory as f64;
        assert!((0.95..=1.05).contains(&share), "{share}\n{trace}");
        assert!(trace.costs().is_empty() || trace.attributed_share() > Some(0.95), "{trace}");
    }
    Ok(())
}

#[cuda_test]
fn running_out_of_memory_names_the_largest_holders() -> Result<()> {
    let (line, block) = (line!(), || Tensor::zeros(&[64 << 20], test_opts()));
    let (kept, freed) = ([block()?, block()?], Tensor::ones(&[256 << 20], test_opts())?);
    drop(freed);
    let all = cuda::properties(test_device())?.total_memory;
    let named = format!("512 MiB in 2 tensors from `zeros` at {}:{line}", file!());
    let error = assert_fails(Tensor::zeros(&[all], test_opts()), ErrorKind::OutOfMemory, &[&named]);
    assert!(
        !error.message().contains("1.00 GiB in a tensor") && !error.message().contains("PYTORCH"),
        "{error}"
    );
    drop(kept);
    Ok(())
}

#[test]
#[serial]
fn a_workers_jobs_and_a_loaders_threads_are_in_the_trace() -> Result<()> {
    let worker = Worker::new(test_device(), || Tensor::ones(&[64, 64], test_opts()))?;
    let job = |x: &mut Tensor| span("job", || x.matmul(x)?.lgamma().map(drop));
    worker.call(job)?;
    let samples = from_fn(8, |index| {
        span("decode", || Tensor::full(&[2], index as i64, Default::default())?.digamma())
    });
    let mut loader = Loader::new(samples, 4)?.workers(2);
    let trace = Trace::record(test_device(), || {
        (0..3).try_for_each(|_| worker.call(job))?;
        loader.epoch().try_for_each(|batch| batch.map(drop))
    })?;
    let rows = |kind: &str, op: &str| {
        let threads = trace.threads().into_iter().filter(|thread| thread.starts_with(kind));
        Vec::from_iter(threads.flat_map(|thread| trace.ops_of(thread)).filter(|row| row.name == op))
    };
    let [in_jobs] = &rows("worker", "lgamma")[..] else { panic!("{trace}") };
    assert_eq!((in_jobs.calls, in_jobs.gpu.is_zero()), (3, !test_device().is_cuda()), "{trace}");
    assert_eq!(rows("loader", "digamma").iter().map(|row| row.calls).sum::<usize>(), 8);
    let spans = |name: &str| {
        trace
            .activities()
            .iter()
            .filter(|own| {
                own.kind == ActivityKind::HostSpan
                    && own.name == name
                    && own.thread.is_some()
                    && own.start < trace.duration
            })
            .count()
    };
    assert_eq!((spans("job"), spans("decode")), (3, 8));
    assert!(trace.ops().iter().all(|op| !op.name.contains("gamma")));
    Ok(())
}

#[test]
#[serial]
fn two_traces_are_compared_by_name() -> Result<()> {
    let (x, file) = (Tensor::ones(&[64], test_opts())?, tempfile::NamedTempFile::new()?);
    let before = Trace::record(test_device(), || span("<b>", || x.exp()?.exp()))?;
    let after = Trace::record(test_device(), || span("<b>", || x.exp()?.tanh()))?;
    let comparison = after.against(&before);
    let calls =
        |name: &str| comparison.ops().into_iter().find(|row| row.name == name).map(|row| row.calls);
    assert_eq!((calls("aten::exp"), calls("aten::tanh")), (Some([2, 1]), Some([0, 1])));
    assert_eq!(
        (comparison.spans()[0].calls, comparison.kernels().len()),
        ([1, 1], 2 * usize::from(test_device().is_cuda()))
    );
    comparison.save_report(&file)?;
    let page = std::fs::read_to_string(&file)?;
    assert!(
        page.matches("<canvas").count() == 2
            && !page.contains("<b>")
            && comparison.to_string().contains("2 → 1")
    );
    Ok(())
}
