//! Spreads a stream of jobs over the CPUs, and takes them back in their order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::thread;

/// One thread cannot feed more.
const MOST_WORKERS: usize = 32;
/// How many jobs each worker has yet to do, so that it need not sleep while this thread does one.
const JOBS_EACH: usize = 3;
/// So few jobs are not worth a thread.
const FIRST_JOBS: usize = 2;

/// Has `fill` set up one job after another, until it returns false. A function that `worker` has
/// made does each, on any thread, and `drain` then gets it. A job is used again once it is drained.
///
/// This thread does a job itself whenever the others have enough, so with one CPU it does all.
pub(crate) fn in_order<J: Default + Send, W: FnMut(&mut J), E>(
    mut fill: impl FnMut(&mut J) -> Result<bool, E>,
    worker: impl Fn() -> W + Sync,
    mut drain: impl FnMut(&mut J) -> Result<(), E>,
) -> Result<(), E> {
    let (orders, queue) = mpsc::channel::<(J, SyncSender<J>)>();
    let (queue, undone) = (Mutex::new(queue), AtomicUsize::new(0));
    let serve = || {
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
        let mut work = worker();
        while let Ok((mut job, reply)) = next() {
            work(&mut job);
            undone.fetch_sub(1, Ordering::Relaxed);
            // After an error, nobody waits for it.
            let _ = reply.send(job);
        }
    };
    let take_back = |done: &Receiver<J>| done.recv().expect("a worker has panicked");
    thread::scope(|scope| {
        // The workers end when this is dropped.
        let orders = orders;
        let (mut spares, mut own_work) = (Vec::new(), worker());
        let (mut under_way, mut most_undone) = (VecDeque::new(), 0);
        for count in 0.. {
            let mut job = spares.pop().unwrap_or_default();
            if !fill(&mut job)? {
                break;
            }
            if count == FIRST_JOBS {
                let spawn = |_| thread::Builder::new().spawn_scoped(scope, serve).ok();
                most_undone = JOBS_EACH * (0..worker_count()).map_while(spawn).count();
            }
            let (reply, done) = mpsc::sync_channel(1);
            if undone.load(Ordering::Relaxed) < most_undone {
                undone.fetch_add(1, Ordering::Relaxed);
                orders.send((job, reply)).expect("the queue outlives its users");
            } else {
                own_work(&mut job);
                reply.send(job).expect("its receiver is here");
            }
            under_way.push_back(done);
            while let Some(first) = under_way.front() {
                let is_full = under_way.len() > 2 * most_undone;
                let job = if is_full { Some(take_back(first)) } else { first.try_recv().ok() };
                let Some(mut job) = job else { break };
                under_way.pop_front();
                drain(&mut job)?;
                spares.push(job);
            }
        }
        under_way.iter().try_for_each(|done| drain(&mut take_back(done)))
    })
}

/// What `work` makes of each item, in their order.
pub(crate) fn map<T: Send, U: Send>(items: Vec<T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    let (mut items, mut results) = (items.into_iter(), Vec::new());
    let Ok(()) = in_order::<(Option<T>, Option<U>), _, std::convert::Infallible>(
        |(item, _)| {
            *item = items.next();
            Ok(item.is_some())
        },
        || |(item, result): &mut (Option<T>, Option<U>)| *result = item.take().map(&work),
        |(_, result)| {
            results.extend(result.take());
            Ok(())
        },
    );
    results
}

/// How many threads [`in_order`] starts.
pub(crate) fn worker_count() -> usize {
    thread::available_parallelism().map_or(0, |cpus| cpus.get() - 1).min(MOST_WORKERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order_though_some_jobs_are_slow() {
        let square = |number: u64| {
            thread::sleep(std::time::Duration::from_micros(number % 7 * 100));
            number * number
        };
        assert!(map((0..200).collect(), square).into_iter().eq((0..200).map(|n| n * n)));
    }

    #[test]
    fn an_error_ends_it() {
        let mut count = 0;
        let fill = |job: &mut u32| {
            count += 1;
            *job = count;
            Ok(true)
        };
        let drain = |job: &mut u32| if *job == 100 { Err(*job) } else { Ok(()) };
        assert_eq!(in_order(fill, || |job: &mut u32| *job *= 2, drain), Err(100));
    }
}
