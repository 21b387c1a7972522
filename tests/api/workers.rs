//! Workers, on the GPU if there is one.

use std::rc::Rc;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use flodl::testing::{cuda_test, stall, test_device, test_opts};
use flodl::{Error, ErrorKind, Result, SharedTensor, Tensor, Worker};
use serial_test::serial;

use crate::assert_fails;
use crate::stalling::{PAUSE, assert_all, current, filled, trample};

/// Its state is a tensor of one number.
fn counter() -> Result<Worker<Tensor>> {
    Worker::new(test_device(), || Tensor::zeros(&[], test_opts()))
}

fn count(total: &mut Tensor) -> Result<f32> {
    total.add_(1)?;
    total.item()
}

#[test]
#[serial]
fn threads_and_tasks_each_get_their_own_reply() -> Result<()> {
    let worker = Worker::builder(test_device()).queue(2).build(|| filled(3))?;
    let job = |scale: i32| move |x: &mut Tensor| SharedTensor::new((&*x * scale)?);
    let runtime = tokio::runtime::Runtime::new()?;
    let tasks: Vec<_> = (0..50)
        .map(|scale| (scale, worker.clone()))
        .map(|(scale, worker)| runtime.spawn(async move { worker.call_async(job(scale)).await }))
        .collect();
    thread::scope(|scope| {
        for scale in 0..8 {
            let worker = &worker;
            let reply = move || worker.call(job(scale))?.into_tensor()?.to_vec();
            scope.spawn(move || assert_all(&reply().unwrap(), 3 * scale));
        }
    });
    for (scale, task) in (0..).zip(tasks) {
        assert_all(&runtime.block_on(task).unwrap()?.into_tensor()?.to_vec()?, 3 * scale);
    }
    Ok(())
}

#[test]
#[serial]
fn an_error_a_panic_or_no_memory_goes_to_that_caller_alone() -> Result<()> {
    let worker = counter()?;
    let before = worker.submit(count)?;
    let failing = worker.submit(|total| total.select(0, 0).map(drop))?;
    let panicking = worker.submit(|_| flodl::no_grad(|| -> Result<()> { panic!("job {}", 3) }))?;
    let greedy = worker.submit(|_| Tensor::zeros(&[1 << 50], test_opts()).map(drop))?;
    assert_eq!((worker.call(count)?, before.wait()?), (2.0, 1.0));
    assert_fails(failing.wait(), ErrorKind::Index, &[]);
    assert_fails(panicking.wait(), ErrorKind::Panicked, &["job 3"]);
    assert_fails(greedy.wait(), ErrorKind::OutOfMemory, &[]);
    assert!(worker.call(|_| Ok(flodl::is_grad_enabled()))?);
    Ok(())
}

#[test]
#[serial]
fn a_failure_to_build_the_state_is_the_constructors() {
    let failing = || Err::<(), _>(Error::new(ErrorKind::Io, "mine", "no weights"));
    assert_fails(Worker::new(test_device(), failing), ErrorKind::Io, &["no weights"]);
    assert_fails(Worker::<()>::new(test_device(), || panic!("oh")), ErrorKind::Panicked, &["oh"]);
    for queue in [0, usize::MAX] {
        assert_fails(
            Worker::builder(test_device()).queue(queue).build(|| Ok(())),
            ErrorKind::InvalidArgument,
            &[],
        );
    }
}

#[test]
#[serial]
fn a_full_queue_holds_senders_back() -> Result<()> {
    let worker = Worker::builder(test_device()).queue(2).build(|| Ok(Vec::new()))?;
    let ((release, held), (starting, started)) = (mpsc::channel::<()>(), mpsc::channel());
    let mut first = worker.submit(move |_| Ok((starting.send(()), held.recv())))?;
    started.recv().unwrap();
    let note = |number| {
        move |seen: &mut Vec<i32>| {
            seen.push(number);
            Ok(seen.clone())
        }
    };
    drop([worker.submit(note(1))?, worker.submit(note(2))?]);
    // There is no room for this one, so cancelling it takes it back.
    let cancelled =
        Box::pin(worker.call_async(note(3))).as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(cancelled.is_pending() && !first.is_complete());
    assert_fails(first.wait_timeout(Duration::from_millis(1)), ErrorKind::NotReady, &[]);
    thread::scope(|scope| {
        let sender = scope.spawn(|| worker.submit(note(4)));
        thread::sleep(PAUSE / 4);
        assert!(!sender.is_finished());
        drop(release);
        assert_eq!(sender.join().unwrap()?.wait()?, [1, 2, 4]);
        Ok(())
    })
}

#[test]
#[serial]
fn dropping_the_last_handle_finishes_the_jobs_and_drops_the_state() -> Result<()> {
    let (sender, received) = mpsc::channel();
    let worker = Worker::new(test_device(), || Ok(Rc::new(sender)))?;
    let replies = (0..20)
        .map(|number| worker.submit(move |sender| Ok(sender.send(number))))
        .collect::<Result<Vec<_>>>()?;
    drop(worker);
    assert_eq!(Vec::from_iter(received.try_iter()), Vec::from_iter(0..20));
    assert_eq!(received.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    replies.into_iter().try_for_each(|reply| reply.wait().map(drop))
}

#[test]
#[serial]
fn a_job_may_hold_its_own_worker_but_not_wait_for_it() -> Result<()> {
    let worker = counter()?;
    let (own, (release, held)) = (worker.clone(), mpsc::channel::<()>());
    let reply = worker.submit(move |_| {
        let _ = held.recv();
        own.call(count)
    })?;
    drop((worker, release));
    assert_fails(reply.wait(), ErrorKind::InvalidArgument, &["its own worker"]);
    Ok(())
}

#[cuda_test]
fn the_reply_waits_for_the_gpu_and_the_next_job_does_not() -> Result<()> {
    let worker = counter()?;
    let stream = worker.call(|_| current())?;
    assert_ne!(stream, current()?);
    let slow = worker.submit(|_| stall(&current()?, PAUSE))?;
    let next = worker.submit(|_| current()?.query())?;
    slow.wait()?;
    assert!(stream.query()?);
    assert!(!next.wait()?, "the second job started only after the first one's GPU work");
    Ok(())
}

#[cuda_test]
fn a_tensor_sent_to_a_worker_is_not_reused_before_the_worker_has_read_it() -> Result<()> {
    let worker = counter()?;
    for (pause, value) in [(Duration::ZERO, 1), (PAUSE, 2)] {
        let (input, (queued, wait)) = (SharedTensor::new(filled(value)?)?, mpsc::channel::<()>());
        let reply = worker.submit(move |_| {
            let _until_the_input_is_dropped = queued;
            stall(&current()?, pause)?;
            input.into_tensor()?.copy()?.download()
        })?;
        let _ = wait.recv();
        trample()?;
        assert_all(&reply.wait()?.wait()?, value);
    }
    Ok(())
}

#[test]
fn a_dropped_reply_cancels_a_waiting_job_only_if_the_worker_is_built_to() -> Result<()> {
    for (cancels, expected) in [(false, vec![1, 2, 3]), (true, vec![1, 3])] {
        let worker =
            Worker::builder(flodl::Device::Cpu).cancel_on_drop(cancels).build(|| Ok(Vec::new()))?;
        let gate = std::sync::Arc::new(std::sync::Barrier::new(2));
        let inside = gate.clone();
        let running = worker.submit(move |done| {
            inside.wait();
            inside.wait();
            done.push(1);
            Ok(())
        })?;
        gate.wait();
        let add = |number| {
            worker.submit(move |done| {
                done.push(number);
                Ok(())
            })
        };
        let (dropped, kept) = (add(2)?, add(3)?);
        drop((running, dropped));
        gate.wait();
        kept.wait()?;
        assert_eq!(worker.call(|done| Ok(done.clone()))?, expected);
    }
    Ok(())
}

#[cuda_test]
fn a_workers_stream_has_its_priority() -> Result<()> {
    let high = flodl::cuda::StreamPriority::High;
    let worker = Worker::builder(test_device()).priority(high).build(|| Ok(()))?;
    assert_eq!(worker.call(|()| Ok(current()?.priority()))?, high);
    Ok(())
}
