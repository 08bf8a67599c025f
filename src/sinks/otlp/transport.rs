//! One attempt to hand a request to a receiver, over HTTP or gRPC.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderName, Uri, uri::PathAndQuery};
use prost::Message;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::settings::{Settings, Signal, pairs};
use base::config::{Otlp, OtlpCompression, OtlpProtocol};
use proxy::net::credentials::{Credentials, Identity};

const LONGEST_REPLY: u64 = 4 << 20;

/// The replies for all signals have this one shape.
#[derive(Clone, Message)]
pub struct Reply {
    #[prost(message, optional, tag = 1)]
    pub partial_success: Option<Rejection>,
}

#[derive(Clone, Message)]
pub struct Rejection {
    #[prost(uint64, tag = 1)]
    pub count: u64,
    #[prost(string, tag = 2)]
    pub message: String,
}

pub struct Failure {
    pub cause: String,
    pub may_retry: bool,
    /// The wait that the receiver asked for.
    pub wait: Option<Duration>,
}

#[derive(Clone)]
enum Client {
    Http(ureq::Agent, Uri),
    Grpc(Channel, &'static str),
}

#[derive(Clone)]
pub struct Transport {
    client: Client,
    headers: HeaderMap,
    compresses: bool,
    timeout: Duration,
}

impl Transport {
    /// Needs a runtime. Errors name neither the URL nor a header's value, which may hold secrets.
    pub fn new(Settings { signal, url, otlp, .. }: &Settings) -> Result<Self> {
        let url: Uri = url
            .parse()
            .ok()
            .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
            .context("its endpoint is not an http or https URL")?;
        let header =
            |(name, value): (String, String)| Ok((name.parse::<HeaderName>()?, value.parse()?));
        let headers = pairs(&otlp.headers)
            .map(header)
            .collect::<Result<_>>()
            .context("its headers cannot be sent")?;
        let identity = Identity::load(otlp.cert_file.as_deref(), otlp.key_file.as_deref())?;
        let credentials = Credentials::load(otlp.ca_file.as_deref(), identity)?;
        let method = match signal {
            Signal::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            Signal::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            Signal::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        };
        let client = match otlp.protocol {
            OtlpProtocol::Http => Client::Http(agent(&url, otlp, credentials)?, url),
            OtlpProtocol::Grpc => Client::Grpc(channel(url, otlp, credentials)?, method),
        };
        Ok(Self {
            client,
            headers,
            compresses: otlp.compression == OtlpCompression::Gzip,
            timeout: otlp.timeout.0,
        })
    }

    pub async fn send(&self, message: impl Message + 'static) -> Result<Reply, Failure> {
        match &self.client {
            Client::Http(agent, url) => {
                let (transport, agent, url) = (self.clone(), agent.clone(), url.clone());
                let posting = tokio::task::spawn_blocking(move || {
                    transport.post(&agent, url, message.encode_to_vec())
                });
                posting.await.map_err(unanswered)?
            }
            Client::Grpc(channel, path) => {
                let mut client = tonic::client::Grpc::new(channel.clone());
                if self.compresses {
                    client = client
                        .send_compressed(CompressionEncoding::Gzip)
                        .accept_compressed(CompressionEncoding::Gzip);
                }
                let mut request = tonic::Request::new(message);
                *request.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
                let call = async {
                    client.ready().await.map_err(unanswered)?;
                    let reply = client.unary(
                        request,
                        PathAndQuery::from_static(path),
                        tonic_prost::ProstCodec::default(),
                    );
                    reply.await.map(tonic::Response::into_inner).map_err(refused)
                };
                tokio::time::timeout(self.timeout, call).await.map_err(unanswered)?
            }
        }
    }

    fn post(self, agent: &ureq::Agent, url: Uri, mut body: Vec<u8>) -> Result<Reply, Failure> {
        let mut request = agent.post(url).content_type("application/x-protobuf");
        if let Some(own) = request.headers_mut() {
            own.extend(self.headers);
        }
        if self.compresses {
            let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = gzip.write_all(&body).and_then(|()| gzip.finish()).map_err(unanswered)?;
            request = request.header("content-encoding", "gzip");
        }
        let mut reply = request.send(&body).map_err(unanswered)?;
        let status = reply.status();
        if status.is_success() {
            // It has taken the data, whatever its body is.
            let body = reply
                .body_mut()
                .with_config()
                .limit(LONGEST_REPLY)
                .read_to_vec()
                .unwrap_or_default();
            return Ok(Reply::decode(&*body).unwrap_or_default());
        }
        let wait = reply.headers().get("retry-after").and_then(|value| {
            let text = value.to_str().ok()?.trim();
            text.parse().ok().map(Duration::from_secs).or_else(|| {
                httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()
            })
        });
        Err(Failure {
            cause: format!("HTTP status {status}"),
            may_retry: matches!(status.as_u16(), 429 | 502..=504),
            wait,
        })
    }
}

fn unanswered(cause: impl ToString) -> Failure {
    Failure { cause: cause.to_string(), may_retry: true, wait: None }
}

fn refused(status: Status) -> Failure {
    use Code::*;
    let wait = status.get_details_retry_info().and_then(|info| info.retry_delay);
    let is_broken_connection = std::error::Error::source(&status).is_some();
    let may_retry = matches!(
        status.code(),
        Cancelled | DeadlineExceeded | Aborted | OutOfRange | Unavailable | DataLoss
    ) || (status.code() == ResourceExhausted && wait.is_some())
        || is_broken_connection;
    Failure {
        cause: format!("gRPC status {:?}: {:?}", status.code(), record::clip(status.message())),
        may_retry,
        wait,
    }
}

fn agent(url: &Uri, otlp: &Otlp, credentials: Credentials) -> Result<ureq::Agent> {
    let config = ureq::Agent::config_builder()
        .tls_config(credentials.for_ureq()?)
        .timeout_global(Some(otlp.timeout.0))
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(proxy::net::proxy_for(url));
    Ok(config.build().into())
}

fn channel(url: Uri, otlp: &Otlp, credentials: Credentials) -> Result<Channel> {
    let is_tls = url.scheme_str() == Some("https");
    let mut endpoint = Endpoint::from(url).connect_timeout(otlp.timeout.0);
    if is_tls {
        endpoint = endpoint.tls_config(credentials.for_tonic()?)?;
    }
    Ok(endpoint.connect_lazy())
}
