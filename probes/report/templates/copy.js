// The bug report's Copy button.

document.getElementById("copy").onclick = async () => {
  const report = document.getElementById("bug-report");
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(report.value);
  } catch {
    // A page that is served over plain HTTP, or shown inside another, gets no clipboard.
    report.select();
    isCopied = document.execCommand("copy");
  }
  document.getElementById("copied").textContent = isCopied ? "Copied." : "The browser refused. The text is selected: press Ctrl+C.";
};
