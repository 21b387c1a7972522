//! The run of `finetune`.

use std::fs;
use std::io::{self, Write};
use std::rc::Rc;

use flodl::checkpoint::Resumable;
use flodl::data::Loader;
use flodl::distributed::{DataParallel, Group, GroupBuilder, Role, relaunch};
use flodl::metrics::{Mean, Progress};
use flodl::optim::{AdamW, Schedule, clip_grad_norm};
use flodl_models::prelude::*;
use flodl_models::{Example, PackedBatch, Tokenizer};

use super::flags::Args;
use crate::command::Fallible;
use crate::saving::Saving;

const HELD_OUT_EVERY: usize = 20;

type Batches = Loader<Packed, PackedBatch>;

#[derive(Resumable)]
struct Run {
    /// The adapters, or the whole model.
    trained: Rc<dyn Module>,
    optimizer: AdamW,
    schedule: Schedule,
    loader: Batches,
}

pub fn run(args: &Args, out: &mut impl Write) -> Fallible<()> {
    if relaunch(args.ranks)? == Role::Launcher {
        return Ok(());
    }
    let group =
        args.loading.device.into_iter().fold(Group::builder(), GroupBuilder::device).join()?;
    if group.rank() == 0 { train(args, &group, out) } else { train(args, &group, &mut io::sink()) }
}

fn train(args: &Args, group: &Group, out: &mut impl Write) -> Fallible<()> {
    // Better to fail before the training than after it.
    fs::create_dir_all(&args.out).map_err(|error| format!("{}: {error}", args.out.display()))?;
    let files = args.loading.open(Some(DType::BF16))?.device(group.device());
    let tokenizer = files.tokenizer()?;
    let [training, held_out] = examples(args, &tokenizer)?;
    let model = Rc::new(files.load::<CausalLm>()?);
    if model.head().weight.dtype() == DType::F16 {
        Err("gradients in f16 would underflow; use --dtype bf16 or f32")?;
    }

    let (length, rows) = (args.length.min(model.sizes().context), usize::from(args.rows));
    let (count, packed) = (training.len(), Packed::new(training, length)?);
    writeln!(
        out,
        "{count} examples in rows of {length} tokens, {:.1}% full",
        100.0 * packed.occupancy()
    )?;
    let loader = packed.loader(rows)?.shuffle(args.seed).shard(group.rank(), group.size())?;
    let (loader, rows) = (loader.device(group.device()), rows.div_ceil(group.size()));
    let parts = args.parts.map_or(rows, usize::from);
    let held_out =
        (!held_out.is_empty()).then(|| Packed::new(held_out, length)?.loader(rows.div_ceil(parts)));
    let mut held_out = held_out.transpose()?.map(|loader| loader.device(group.device()));

    flodl::manual_seed(args.seed.wrapping_add(group.rank() as u64))?;
    let lora = (!args.full).then(|| adapt(args, &model)).transpose()?.map(Rc::new);
    let trained = lora.clone().map_or(model.clone() as Rc<dyn Module>, |lora| lora);
    let parallel = DataParallel::new(&*trained, group)?;
    let (parameters, rate) =
        (trained.parameters(), args.rate.unwrap_or(if args.full { 2e-5 } else { 2e-4 }));
    let mut optimizer =
        AdamW::builder(parameters.clone(), rate).weight_decay(0.0).master_weights(true).build()?;
    let total = args.steps.map_or(u64::from(args.epochs) * loader.len() as u64, u64::from);
    let schedule =
        Schedule::cosine(total - total / 20, 0.0).warm_up(total / 20).start(&mut optimizer)?;

    let mut run = Run { trained, optimizer, schedule, loader };
    let (mut saving, mut step) = (
        Saving::start(&args.saving, &mut run, Some(group).filter(|group| group.size() > 1))?,
        CompiledStep::new(),
    );
    if let Some(gib) = args.budget {
        step = step.memory_budget((gib * f64::from(1 << 30)) as usize);
    }
    if run.schedule.steps() > 0 {
        writeln!(out, "resumed after step {}", run.schedule.steps())?;
    }
    // Evaluates, and starts on the steps up to the next evaluation.
    let mut report = |done: u64, out: &mut dyn Write| -> Fallible<_> {
        if let Some(batches) = &mut held_out {
            writeln!(out, "step {done:5}  held-out loss {:.4}", evaluate(&model, batches)?)?;
        }
        model.train();
        let until = (done + 1).next_multiple_of(args.evaluate_every).min(total).max(done);
        let progress = || Progress::new(until - done).label(&format!("to step {until} of {total}"));
        Ok((until, (group.rank() == 0).then(progress)))
    };
    let mean = Mean::new(group.device())?;
    let (mut until, mut progress) = report(run.schedule.steps(), out)?;
    while run.schedule.steps() < total {
        for batch in run.loader.epoch().take((total - run.schedule.steps()) as usize) {
            let loss = step.run_group(&batch?, &(), |batch, ()| {
                run.optimizer.zero_grad();
                let loss = model.accumulate(batch, parts)?;
                parallel.average_gradients_by(&batch.token_count()?)?;
                clip_grad_norm(&parameters, 1.0)?;
                run.optimizer.step()?;
                Ok(loss)
            })?;
            run.schedule.step(&mut run.optimizer)?;
            mean.add(&loss)?;
            progress.iter_mut().try_for_each(|progress| progress.step(&loss).map(drop))?;
            if saving.after_step(run.schedule.steps(), &mut run)?.is_break() {
                return Ok(());
            }
            if run.schedule.steps() == until {
                progress.map(Progress::finish).transpose()?;
                let loss = group.take_mean(&mean)?;
                if !loss.is_finite() {
                    Err(format!("the loss is {loss} by step {until}; try a lower --rate"))?;
                }
                writeln!(out, "step {until:5}  training loss {loss:.4}")?;
                (until, progress) = report(until, out)?;
            }
        }
    }
    saving.finish(&mut run)?;
    match &lora {
        _ if group.rank() > 0 => {}
        Some(lora) => lora.save(&args.out)?,
        None => model.save(&args.out).and_then(|()| tokenizer.save(&args.out))?,
    }
    Ok(writeln!(out, "saved in {}", args.out.display())?)
}

/// Those to train on, and those to evaluate on.
fn examples(args: &Args, tokenizer: &Tokenizer) -> Fallible<[Vec<Example>; 2]> {
    let mut training = tokenizer.read_examples(&args.data)?;
    let held_out = match (&args.held_out, &mut training[..]) {
        (Some(path), _) => tokenizer.read_examples(path)?,
        // One long text gives its end.
        (None, [text])
            if text.counted().count() + 1 == text.tokens().len()
                && text.tokens().len() >= 2 * HELD_OUT_EVERY =>
        {
            let tokens = text.tokens().to_vec();
            let (start, end) = tokens.split_at(tokens.len() - tokens.len() / HELD_OUT_EVERY);
            *text = Example::new(start.iter().copied());
            vec![Example::new(end.iter().copied())]
        }
        (None, _) => {
            let mut numbers = 1..;
            training
                .extract_if(.., |_| numbers.next().is_some_and(|own| own % HELD_OUT_EVERY == 0))
                .collect()
        }
    };
    if held_out.is_empty() {
        writeln!(
            io::stderr(),
            "there are too few examples to hold any out; give some with --held-out"
        )?;
    }
    Ok([training, held_out])
}

fn adapt(args: &Args, model: &CausalLm) -> Result<Lora> {
    if let Some(adapter) = &args.adapter {
        return Lora::load(model, adapter);
    }
    let alpha = args.alpha.unwrap_or(2.0 * args.rank as f64);
    let settings =
        Lora::builder(args.rank).alpha(alpha).base_model(args.loading.model.to_string_lossy());
    if args.targets.is_empty() { settings } else { settings.targets(&args.targets) }.build(model)
}

/// The mean loss of all counted tokens.
fn evaluate(model: &CausalLm, batches: &mut Batches) -> Result<f64> {
    model.eval();
    let (mut sum, mut count) = (0.0, 0);
    for batch in batches.epoch() {
        let batch = batch?;
        sum += f64::from(no_grad(|| model.summed_loss(&batch))?.item::<f32>()?);
        count += batch.token_count()?.item::<i64>()?;
    }
    Ok(sum / count as f64)
}
