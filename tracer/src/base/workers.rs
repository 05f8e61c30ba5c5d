//! Spreads a stream of jobs over the CPUs, and takes them back in their order.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::thread;

/// One thread cannot feed more.
const MOST_WORKERS: usize = 32;
/// How many jobs are under way for each worker, so that none waits for the slowest.
const JOBS_EACH: usize = 3;
/// So few jobs are not worth a thread.
const FIRST_JOBS: usize = 2;

/// Has `fill` set up one job after another, until it returns false. A function that `worker` has
/// made does each, on any thread, and `drain` then gets it. A job is used again once it is drained.
///
/// With one CPU, or if no thread can be had, it all happens on this thread.
pub(crate) fn in_order<J: Default + Send, W: FnMut(&mut J), E>(
    mut fill: impl FnMut(&mut J) -> Result<bool, E>,
    worker: impl Fn() -> W + Sync,
    mut drain: impl FnMut(&mut J) -> Result<(), E>,
) -> Result<(), E> {
    let (orders, queue) = mpsc::channel::<(J, SyncSender<J>)>();
    let queue = Mutex::new(queue);
    let serve = || {
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
        let mut work = worker();
        while let Ok((mut job, reply)) = next() {
            work(&mut job);
            // After an error, nobody waits for it.
            let _ = reply.send(job);
        }
    };
    let take_back = |done: Receiver<J>| done.recv().expect("a worker has panicked");
    thread::scope(|scope| {
        // The workers end when this is dropped.
        let orders = orders;
        let (mut job, mut own_work) = (J::default(), worker());
        let (mut under_way, mut most) = (VecDeque::new(), 0);
        for count in 0.. {
            if !fill(&mut job)? {
                break;
            }
            if count == FIRST_JOBS {
                let spawn = |_| thread::Builder::new().spawn_scoped(scope, serve).ok();
                most = JOBS_EACH * (0..worker_count()).map_while(spawn).count();
            }
            if most == 0 {
                own_work(&mut job);
                drain(&mut job)?;
                continue;
            }
            let (reply, done) = mpsc::sync_channel(1);
            orders.send((std::mem::take(&mut job), reply)).expect("the queue outlives its users");
            under_way.push_back(done);
            if under_way.len() >= most {
                job = under_way.pop_front().map(take_back).unwrap_or_default();
                drain(&mut job)?;
            }
        }
        under_way.into_iter().try_for_each(|done| drain(&mut take_back(done)))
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
    match thread::available_parallelism().map_or(1, usize::from) {
        1 => 0,
        cpus => cpus.min(MOST_WORKERS),
    }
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
