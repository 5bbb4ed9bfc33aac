//! `/metrics/workers`.

use http::Response;

use crate::support::client::get;
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::server;

#[tokio::test]
async fn a_slow_dead_huge_or_garbled_page_costs_only_its_own_samples() {
    let good = "# TYPE running gauge\nrunning{model=\"m\"} 3\n";
    let mut addresses = Vec::new();
    for page in
        [Some(good.to_owned()), None, Some("x 1\n".repeat(3 << 20)), Some("<html>".to_owned()), Some(good.to_owned())]
    {
        addresses.push(
            server::http(move |request| {
                let page = page.clone().filter(|_| request.uri() == "/stats" && request.headers().contains_key("x-key"));
                async move { Response::new(if let Some(page) = page { page.into() } else { std::future::pending().await }) }
            })
            .await,
        );
    }
    addresses.push(server::tcp(async |stream| drop(stream)).await);
    let config = format!(
        "upstreams:\n  m:\n{}    metrics: /stats\n    worker_headers: {{x-key: inner-key}}\n",
        servers(0, &addresses)
    );
    let gpulb = Gpulb::start(Host::with_gpus(6), &config).await;
    let page = String::from_utf8(get(gpulb.admin, "/metrics/workers", &[]).await.body.into()).unwrap();
    let sample = |gpu| format!("running{{upstream=\"m\",gpu=\"{gpu}\",worker=\"{gpu}\",model=\"m\"}} 3\n");
    assert!(page.contains(&format!("# TYPE running gauge\n{}{}", sample(0), sample(4))), "{page}");
    let ups: String = page
        .lines()
        .filter(|line| line.starts_with("gpulb_worker_metrics_up"))
        .filter_map(|line| line.chars().last())
        .collect();
    assert_eq!(ups, "100010");
    assert!(["too slow", "over 8", "line 1"].iter().all(|cause| page.contains(cause)), "{page}");
}
