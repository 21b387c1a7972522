//! LoRA training and decoding on Llamas with random weights, as `pytorch_language.py` times them.

use std::time::Instant;

use clap::{Parser, ValueEnum};
use flodl::cuda;
use flodl::nn::{init, linear_layers};
use flodl::optim::AdamW;
use flodl::profile::Trace;
use flodl_models::prelude::*;
use flodl_models::{Config, Example, Llama};
use serde_json::{Value, json};

const VOCABULARY: usize = 128_256;
const EXAMPLES: usize = 1024;
const WARM_UP: usize = 12;
const ROUNDS: usize = 5;
const PROMPT: u32 = 32;
const NEW_TOKENS: usize = 200;

/// Prints one JSON object for each job.
#[derive(Parser)]
struct Args {
    /// [default: all]
    jobs: Vec<Job>,
    /// In place of the model's own number, for a quick trial
    #[arg(long)]
    layers: Option<u16>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    /// Also prints what was fused, and the time of each kernel in one step
    #[arg(long)]
    explain: bool,
    /// Given by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Job {
    /// Llama 3.2 1B: adapters of rank 16, with four rows of 768 tokens in turn for each step
    Lora,
    /// The same model, writing one sequence
    Decode,
    /// Llama 3.1 8B in 4 bits: adapters of rank 16, with one row of 2,048 tokens for each step, in 12 GiB
    FourBits,
}

fn llama(job: Job, layers: Option<u16>, device: Device) -> Result<Llama> {
    let is_large = job == Job::FourBits;
    let (width, inner, own_layers) = if is_large { (4096, 14_336, 32) } else { (2048, 8192, 16) };
    let rotary = json!({
        "rope_type": "llama3", "rope_theta": 5e5, "factor": if is_large { 8.0 } else { 32.0 },
        "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    });
    let config = Config::new("llama")
        .with("vocab_size", VOCABULARY)
        .with("hidden_size", width)
        .with("intermediate_size", inner)
        .with("num_hidden_layers", layers.unwrap_or(own_layers))
        .with("num_key_value_heads", 8)
        .with("max_position_embeddings", 131_072)
        .with("tie_word_embeddings", !is_large)
        .with("rope_parameters", rotary);
    // The device gets one layer at a time, as it does from `Pretrained`.
    let model = init::with_options(DType::BF16, || init::skip(|| Llama::new(&config)))?;
    for layer in linear_layers(&model, &["*_proj"])?.iter().filter(|_| is_large) {
        layer.move_to(device)?;
        init::normal(&layer.weight()?, 0.0, 0.02)?;
        layer.quantize()?;
    }
    if device.is_cuda() {
        cuda::empty_cache()?;
    }
    model.move_to(device)?;
    let mut matrices = model.parameters().into_iter().filter(|parameter| parameter.ndim() == 2);
    matrices.try_for_each(|matrix| init::normal(&matrix, 0.0, 0.02)).map(|()| model)
}

/// Of 40 to 320 tokens, by Knuth's linear congruential generator, so that both sides have the same.
fn examples() -> impl Iterator<Item = Example> {
    let mut state = 0_u64;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((state >> 33) % bound as u64) as u32
    };
    (0..EXAMPLES).map(move |_| {
        Example::new(Vec::from_iter((0..=40 + below(281)).map(|_| below(VOCABULARY))))
    })
}

/// The median of what `round` counts for each second.
fn rate(device: Device, mut round: impl FnMut() -> Result<usize>) -> Result<f64> {
    let wait = || if device.is_cuda() { cuda::synchronize(device) } else { Ok(()) };
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let start = wait().map(|()| Instant::now())?;
        let count = round()?;
        rates.push(wait().map(|()| count as f64 / start.elapsed().as_secs_f64())?);
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates[ROUNDS / 2].round())
}

fn train(model: &Llama, job: Job, args: &Args, device: Device) -> Result<Value> {
    let (length, rows, steps) = if job == Job::Lora { (768, 4, 8) } else { (2048, 1, 2) };
    let mut loader = Packed::new(examples(), length)?.loader(rows)?.shuffle(0);
    let counted = loader.epoch().map(|batch| {
        let batch = batch?;
        Ok((batch.token_count()?.item::<i64>()? as usize, batch.to(device)?))
    });
    let batches = counted.collect::<Result<Vec<_>>>()?;
    let mut optimizer = AdamW::new(Lora::builder(16).alpha(32.0).build(model)?.parameters(), 2e-4)?;
    let (mut batches, mut step, mut loss) = (batches.iter().cycle(), CompiledStep::new(), None);
    if job == Job::FourBits {
        step = step.memory_budget(12 << 30);
    }
    let mut learn = |steps: usize| {
        batches.by_ref().take(steps).try_fold(0, |tokens, (count, batch)| {
            loss = Some(step.run_group(batch, &(), |batch, ()| {
                optimizer.zero_grad();
                let loss = model.accumulate(batch, rows)?;
                optimizer.step().map(|()| loss)
            })?);
            Ok(tokens + count)
        })
    };
    let start = Instant::now();
    learn(WARM_UP)?;
    let (ready, tokens_per_s) = (start.elapsed().as_secs_f64(), rate(device, || learn(steps))?);
    if args.explain {
        eprintln!("{}", Trace::record(device, || learn(1))?);
        eprintln!("{}", step.explain());
    }
    let (loss, reasons) = (loss.map(|loss| loss.item::<f32>()).transpose()?, step.eager_reasons());
    Ok(
        json!({ "tokens_per_s": tokens_per_s, "ready_s": ready.round(), "loss": loss, "eager_reasons": reasons }),
    )
}

/// The time includes reading the prompt.
fn decode(model: &Llama, args: &Args, device: Device) -> Result<Value> {
    model.eval();
    let (generator, prompts) = (TokenGenerator::new(model), [Vec::from_iter(0..PROMPT)]);
    let options = GenerationOptions::new(NEW_TOKENS).stop_tokens(&[]);
    let (write, start) = (|| Ok(generator.generate(&prompts, &options)?[0].len()), Instant::now());
    write()?;
    let (ready, tokens_per_s) = (start.elapsed().as_secs_f64(), rate(device, write)?);
    if args.explain {
        let mut tokens = generator.start(&prompts, &options)?.skip(20);
        tokens.next().transpose()?;
        eprintln!("{}", Trace::record(device, || tokens.next().transpose())?);
        eprintln!("{}", generator.explain());
    }
    Ok(
        json!({ "tokens_per_s": tokens_per_s, "ready_s": ready.round(), "stats": format!("{:?}", generator.stats()) }),
    )
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    eprintln!("flodl {}, {}, on {device}", env!("FLODL_COMMIT"), env!("FLODL_COMPILER"));
    for &job in if args.jobs.is_empty() { Job::value_variants() } else { &args.jobs } {
        flodl::manual_seed(0)?;
        if device.is_cuda() {
            cuda::empty_cache()?;
            cuda::reset_peak_memory(device)?;
        }
        let model = llama(job, args.layers, device)?;
        let mut line = if job == Job::Decode {
            decode(&model, &args, device)
        } else {
            train(&model, job, &args, device)
        }?;
        let memory = device.is_cuda().then(|| cuda::memory_stats(device)).transpose()?;
        line["job"] = json!(job.to_possible_value().map(|value| value.get_name().to_owned()));
        line["held_mib"] = json!(memory.map(|memory| memory.peak_reserved >> 20));
        println!("{line}");
    }
    Ok(())
}
