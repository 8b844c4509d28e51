//! A blocking HTTP/1.1 client that adds as little as it can to what it times.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// One connection, kept alive.
#[derive(Debug)]
pub(crate) struct Client {
    stream: BufReader<TcpStream>,
    line: String,
    body: Vec<u8>,
}

/// Each of `headers` ends in CRLF.
pub(crate) fn post_head(path: &str, headers: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: bench\r\n{headers}Content-Length: {length}\r\n\r\n")
}

pub(crate) fn get(from: SocketAddr, path: &str) -> String {
    let request = format!("GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n");
    String::from_utf8(Client::connect(from).call(request.as_bytes()).into()).unwrap()
}

impl Client {
    pub(crate) fn connect(to: SocketAddr) -> Self {
        let stream = TcpStream::connect(to).unwrap();
        stream.set_nodelay(true).unwrap();
        let patience = Some(Duration::from_secs(60));
        stream.set_read_timeout(patience).unwrap();
        Self {
            stream: BufReader::new(stream),
            line: String::new(),
            body: Vec::new(),
        }
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    /// Sends the rest of a request, and returns the body of its response, which must be a 200.
    pub(crate) fn call(&mut self, request: &[u8]) -> &[u8] {
        self.send(request);
        let status = self.line();
        assert!(
            status.starts_with("HTTP/1.1 200"),
            "it responded {status:?}"
        );
        let mut length = None;
        while let Some((name, value)) = self.line().split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                length = value.trim().parse().ok();
            }
        }
        self.body.clear();
        if let Some(length) = length {
            self.read_more(length);
            return &self.body;
        }
        loop {
            let length = usize::from_str_radix(self.line().trim(), 16).unwrap();
            self.read_more(length);
            self.line();
            if length == 0 {
                return &self.body;
            }
        }
    }

    fn read_more(&mut self, length: usize) {
        let start = self.body.len();
        self.body.resize(start + length, 0);
        self.stream.read_exact(&mut self.body[start..]).unwrap();
    }

    fn line(&mut self) -> &str {
        self.line.clear();
        self.stream.read_line(&mut self.line).unwrap();
        &self.line
    }
}
