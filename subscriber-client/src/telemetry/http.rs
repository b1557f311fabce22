//! `--metrics`: Prometheus metrics and a health route.

use pgmi_core::model::error::{Error, Result};
use tiny_http::{Header, Response};

use super::metrics_list::MetricsList;

const OPENMETRICS: &str =
    "Content-Type: application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the process ends.
pub fn serve_metrics(address: &str, metrics: &MetricsList) -> Result<()> {
    let server = tiny_http::Server::http(address).map_err(|error| {
        Error::stop(
            format!("cannot listen on {address}: {error}"),
            "give --metrics a free HOST:PORT, such as 127.0.0.1:9187",
        )
    })?;
    log::info!("serving /metrics and /health on http://{}", server.server_addr());

    let metrics = metrics.clone();
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let response = match request.url().split('?').next() {
                Some("/metrics") => {
                    let text = metrics.encode();
                    let header = OPENMETRICS.parse::<Header>();
                    header.into_iter().fold(Response::from_data(text), Response::with_header)
                }
                Some("/health") if metrics.is_healthy() => Response::from_string("ok\n"),
                Some("/health") => Response::from_string("not replicating\n").with_status_code(503),
                _ => Response::from_string("try /metrics or /health\n").with_status_code(404),
            };
            let _ = request.respond(response);
        }
    });
    Ok(())
}
