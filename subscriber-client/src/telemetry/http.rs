//! `--metrics`: Prometheus metrics and a health route.

use pgmi_core::model::error::{Error, Result};
use tiny_http::{Header, Response};

use super::metrics::Metrics;

const OPENMETRICS: &str =
    "Content-Type: application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the process ends.
pub fn serve_metrics(address: &str, slot: &str, metrics: &Metrics) -> Result<()> {
    let server = tiny_http::Server::http(address).map_err(|error| {
        Error::stop(
            format!("cannot listen on {address}: {error}"),
            "give --metrics a free HOST:PORT, such as 127.0.0.1:9187",
        )
    })?;
    log::info!("serving /metrics and /health on http://{}", server.server_addr());
    let registry = metrics.registry(slot);
    let metrics = metrics.clone();
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let response = match request.url().split('?').next() {
                Some("/metrics") => {
                    metrics.renew_lag();
                    let mut text = String::new();
                    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
                    let header = OPENMETRICS.parse::<Header>();
                    header.into_iter().fold(Response::from_data(text), Response::with_header)
                }
                Some("/health") if metrics.healthy.get() == 1 => Response::from_string("ok\n"),
                Some("/health") => Response::from_string("not replicating\n").with_status_code(503),
                _ => Response::from_string("try /metrics or /health\n").with_status_code(404),
            };
            let _ = request.respond(response);
        }
    });
    Ok(())
}
