//! `tracer top`.

mod columns;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::{event, execute, terminal as modes};
use tokio::task::JoinHandle;

use crate::base::ids::Pid;
use crate::cli::support::messages::Verbosity;
use crate::kernel;
use crate::kernel::signals::StopSignals;
use crate::map::{self, HostScanner, SortKey};
use screen::{Flow, Screen};

/// How soon the first rates appear, and a signal is heeded.
const GLANCE: Duration = Duration::from_millis(250);

/// Show how much each VM runs, and what keeps it from running
///
/// Keys: the arrows and page keys choose a VM, and Enter runs `tracer why` for it; n, p, r, w and e
/// sort by name, pid, run, wait and exits, and again to reverse; v hides the vCPUs; q quits.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer top
  tracer top --sort wait --delay 5
  tracer top --batch --iterations 1")]
pub(in crate::cli) struct Args {
    /// The time between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_delay)]
    delay: Duration,
    /// The column to sort by
    #[arg(short, long, value_enum, default_value = "run", ignore_case = true)]
    sort: SortKey,
    /// Print each update as plain text, which needs no terminal
    #[arg(short, long)]
    batch: bool,
    /// Stop after this many updates
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    #[command(flatten)]
    verbosity: Verbosity,
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "use 0.1 to 86400 seconds".into())
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    ensure!(
        args.batch || io::stdout().is_terminal(),
        "top needs a terminal; use `tracer top --batch` for plain text, or `tracer map --json`"
    );
    let mut sampler = Sampler::new(&args)?;
    if args.batch {
        print_updates(&mut sampler)?;
    } else {
        let runtime = kernel::runtime()?;
        let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
        let outcome = runtime.block_on(draw_updates(&mut sampler, &mut terminal));
        drop(terminal);
        // A terminal that has hung up cannot be restored, and need not be.
        let _ = ratatui::try_restore();
        outcome?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Takes the readings, and keeps the screen's figures up to date.
struct Sampler {
    scanner: HostScanner,
    last: map::View,
    screen: Screen,
    delay: Duration,
    updates_left: Option<u64>,
}

impl Sampler {
    fn new(args: &Args) -> Result<Self> {
        let mut scanner = HostScanner::new();
        scanner.measure_stalls();
        let last = scanner.view()?;
        let mut screen = Screen::new(args.sort);
        screen.show(map::rates(&last, &last), last.source);
        Ok(Self { scanner, last, screen, delay: args.delay, updates_left: args.iterations })
    }

    fn is_done(&self) -> bool {
        self.updates_left == Some(0)
    }

    fn update(&mut self) -> Result<()> {
        let now = self.scanner.view()?;
        self.screen.show(map::rates(&self.last, &now), now.source);
        self.last = now;
        self.updates_left = self.updates_left.map(|left| left - 1);
        Ok(())
    }
}

fn print_updates(sampler: &mut Sampler) -> Result<()> {
    while !sampler.is_done() {
        std::thread::sleep(sampler.delay);
        sampler.update()?;
        writeln!(io::stdout(), "{}\n{}", sampler.screen.summary(), sampler.screen.table(None))?;
    }
    Ok(())
}

async fn draw_updates(sampler: &mut Sampler, terminal: &mut DefaultTerminal) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let stopped = tokio::spawn(async move { signals.next().await });
    let mut due = Instant::now() + GLANCE.min(sampler.delay);
    let mut changed = true;
    while !stopped.is_finished() {
        if std::mem::take(&mut changed) {
            terminal.draw(|frame| sampler.screen.draw(frame))?;
        }
        if event::poll(due.saturating_duration_since(Instant::now()).min(GLANCE))? {
            changed = true;
            match event::read()?.as_key_press_event().map(|key| sampler.screen.press(key)) {
                Some(Flow::Quit) => break,
                Some(Flow::Why(vmm)) => run_why(vmm, terminal, &stopped).await?,
                Some(Flow::Go) | None => {}
            }
        }
        if Instant::now() >= due {
            if sampler.is_done() {
                break;
            }
            sampler.update()?;
            (due, changed) = (Instant::now() + sampler.delay, true);
        }
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// Gives the terminal to `tracer why`, and takes it back at a key. Its answer stays in the scrollback.
async fn run_why(vmm: Pid, terminal: &mut DefaultTerminal, stopped: &JoinHandle<()>) -> Result<()> {
    terminal.show_cursor()?;
    ratatui::try_restore()?;
    let mut why = Command::new("/proc/self/exe");
    why.arg0("tracer")
        .arg("why")
        .arg(vmm.to_string())
        .status()
        .context("cannot run `tracer why`")?;
    writeln!(io::stdout(), "Press a key to go back.")?;
    modes::enable_raw_mode()?;
    while !(stopped.is_finished() || event::poll(GLANCE)? && event::read()?.is_key_press()) {
        tokio::task::yield_now().await;
    }
    execute!(io::stdout(), modes::EnterAlternateScreen)?;
    let size = terminal.size()?;
    Ok(terminal.resize(size.into())?)
}
