//! Serves the metrics over HTTP, one request for each connection.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::metrics;

/// The longest request, with its headers.
const LONGEST_REQUEST: usize = 8192;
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

pub(super) async fn serve(listener: TcpListener, scrape: Scrape) {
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

/// hyper itself refuses a request that is malformed or too long.
async fn answer(stream: TcpStream, scrape: Scrape) -> hyper::Result<()> {
    let service = service_fn(|request| respond(request, &scrape));
    let mut options = http1::Builder::new();
    options.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
    options.title_case_headers(true).auto_date_header(false);
    options.serve_connection(TokioIo::new(stream), service).await
}

async fn respond(request: Request<Incoming>, scrape: &Scrape) -> Result<Response<String>> {
    let (status, body) = match (request.method().as_str(), request.uri().path()) {
        ("GET" | "HEAD", "/metrics" | "/") => {
            let (reply, metrics) = oneshot::channel();
            scrape.send(reply).await?;
            (StatusCode::OK, metrics.await?)
        }
        ("GET" | "HEAD", _) => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into()),
    };
    let response = Response::builder().status(status).header(header::ALLOW, "GET, HEAD");
    Ok(response.header(header::CONTENT_TYPE, metrics::CONTENT_TYPE).body(body)?)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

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
        let too_long = "x".repeat(LONGEST_REQUEST);
        for (request, status, end) in [
            ("GET /other HTTP/1.1\r\n\r\n", "404", "/metrics.\n"),
            ("PUT /metrics HTTP/1.1\r\n\r\n", "405", "GET.\n"),
            (&too_long, "431", "\r\n\r\n"),
            ("\0\r\n\r\n", "400", "\r\n\r\n"),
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
