//! The signals that ask us to stop.

use std::io;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// While this exists, and after it, these signals no longer end the process.
pub(crate) struct StopSignals(Vec<Signal>);

impl StopSignals {
    /// Needs a tokio runtime.
    pub(crate) fn new() -> io::Result<Self> {
        // A file that outgrows its limit then gives an error, as on a full disk.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let status = procfs::process::Process::myself().and_then(|process| process.status());
        let under_nohup = status.is_ok_and(|status| status.sigign & 1 << (libc::SIGHUP - 1) != 0);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter();
        let kinds = kinds.chain((!under_nohup).then(SignalKind::hangup));
        kinds.map(signal).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) async fn next(&mut self) {
        std::future::poll_fn(|context| {
            let any = self.0.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
            if any { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
