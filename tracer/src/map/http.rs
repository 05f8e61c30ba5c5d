//! Just enough of HTTP/1.1 to be scraped: one request for each connection.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// The longest request, with its headers.
const LONGEST_REQUEST: u64 = 8192;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
/// One more connection than this ends the oldest, so idle ones cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 16;

/// Asks for the metrics, by sending the channel for the reply.
type Scrape = mpsc::Sender<oneshot::Sender<String>>;

/// Reads `PORT` and `:PORT`, which are on loopback, and `HOST:PORT`.
pub(crate) fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let forms = "use PORT for loopback, or HOST:PORT such as 0.0.0.0:9823 or [::1]:9823";
    if let Some(port) = text.to_ascii_lowercase().strip_prefix("localhost:") {
        return port
            .parse()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into())
            .map_err(|_| forms.into());
    }
    let mut addresses = text.to_socket_addrs().map_err(|error| format!("{error}; {forms}"))?;
    addresses.next().ok_or_else(|| forms.into())
}

pub(crate) fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address).with_context(|| {
        format!("cannot serve metrics at {address}; give --metrics another address")
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(crate) async fn serve(listener: TcpListener, scrape: Scrape) {
    let mut connections: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.retain(|connection| !connection.is_finished());
                if connections.len() == MOST_CONNECTIONS
                    && let Some(oldest) = connections.pop_front()
                {
                    oldest.abort();
                }
                connections.push_back(tokio::spawn(timeout(
                    LONGEST_CONNECTION,
                    answer(stream, scrape.clone()),
                )));
                // In a burst, each gets its turn before later ones can end it.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                log::debug!("cannot accept a scrape: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn answer(mut stream: TcpStream, scrape: Scrape) -> io::Result<()> {
    let request = request_line(&mut stream).await?.unwrap_or_default();
    let mut words = request.split_whitespace();
    let (method, path) = (words.next(), words.next().and_then(|target| target.split('?').next()));
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics" | "/")) => {
            let (reply, metrics) = oneshot::channel();
            scrape.send(reply).await.map_err(io::Error::other)?;
            ("200 OK", metrics.await.map_err(io::Error::other)?)
        }
        (Some("GET" | "HEAD"), Some(_)) => {
            ("404 Not Found", "The metrics are at /metrics.\n".into())
        }
        (_, Some(_)) => ("405 Method Not Allowed", "Use GET.\n".into()),
        (_, None) => (
            "400 Bad Request",
            format!("Send an HTTP request of at most {LONGEST_REQUEST} bytes.\n"),
        ),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await?;
    if method != Some("HEAD") {
        stream.write_all(body.as_bytes()).await?;
    }
    stream.shutdown().await
}

/// Reads up to the blank line that ends the headers. `None` if that never comes.
async fn request_line(stream: &mut TcpStream) -> io::Result<Option<String>> {
    let mut lines = BufReader::new(stream.take(LONGEST_REQUEST)).split(b'\n');
    let first = lines.next_segment().await?;
    while let Some(line) = lines.next_segment().await? {
        if line.trim_ascii().is_empty() {
            return Ok(first.map(|first| String::from_utf8_lossy(&first).into_owned()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_on_loopback_unless_it_says_otherwise() {
        for text in ["9823", ":9823", " LocalHost:9823 ", "127.0.0.1:9823"] {
            assert_eq!(parse_address(text).unwrap().to_string(), "127.0.0.1:9823");
        }
        assert!(parse_address("[::]:9823").unwrap().ip().is_unspecified());
        for text in ["", "65536", "0.0.0.0", "localhost:x"] {
            assert!(parse_address(text).unwrap_err().contains("HOST:PORT"), "{text}");
        }
    }

    #[tokio::test]
    async fn idle_and_wrong_requests_do_not_stop_a_scrape() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (scrape, mut scrapes) = mpsc::channel(1);
        tokio::spawn(serve(listener, scrape));
        tokio::spawn(async move {
            while let Some(reply) = scrapes.recv().await {
                reply.send("up 1\n".to_owned()).unwrap();
            }
        });
        let mut idle = Vec::new();
        for _ in 0..2 * MOST_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        let too_long = "x".repeat(LONGEST_REQUEST as usize);
        for (request, status, end) in [
            ("GET /other HTTP/1.1\r\n\r\n", "404", "/metrics.\n"),
            ("PUT /metrics HTTP/1.1\r\n\r\n", "405", "GET.\n"),
            (&too_long, "400", "bytes.\n"),
            ("HEAD /metrics HTTP/1.0\n\n", "200", "\r\n\r\n"),
            ("GET /metrics?x HTTP/1.1\r\nHost: h\r\n\r\n", "200", "\r\n\r\nup 1\n"),
        ] {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
            let mut response = String::new();
            stream.read_to_string(&mut response).await.unwrap();
            assert!(response[9..].starts_with(status) && response.ends_with(end), "{response}");
        }
    }
}
