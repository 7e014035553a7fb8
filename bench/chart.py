"""The README's chart."""

from matplotlib import pyplot

from bench.harness import ratio

HEADLINES = {
    "euclidean, 128 wide, float32": "Euclidean matrix",
    "cityblock, float32": "Manhattan matrix",
    "jensenshannon, float32": "Jensen-Shannon matrix",
    "jaccard, 2,048 bits": "Jaccard matrix",
    "Mahalanobis, fit included": "Mahalanobis matrix",
    "Gower, from a DataFrame": "Gower matrix",
    "knn euclidean, 128 wide, uniform": "10 nearest in 128 dimensions",
    "self-join, 3 wide, uniform, float32": "10 nearest in three dimensions",
    "knn sparse cosine": "sparse cosine 10 nearest",
    "silhouette euclidean, 10,000 × 32, 10 clusters": "silhouette",
    "spanning tree, 10,000 × 40, uniform": "spanning tree",
    "Pearson, a tenth missing": "correlation with missing values",
    "MIC, all pairs, n = 1,000": "MIC, all pairs",
}


def draw(results, path):
    shown = sorted((result for result in results if result["name"] in HEADLINES and result["peers"]), key=ratio)
    figure, ax = pyplot.subplots(figsize=(7.5, 0.9 + 0.3 * len(shown)), layout="constrained")
    bars = ax.barh([HEADLINES[result["name"]] for result in shown], [ratio(result) - 1 for result in shown], left=1)
    labels = [f"{float(f'{ratio(r):.2g}'):g}× {min(r['peers'], key=r['peers'].get)}" for r in shown]
    ax.bar_label(bars, labels, padding=4)
    ax.set(xscale="log", xlim=(1, 6 * ratio(shown[-1])), xlabel="times as fast as the fastest peer")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
