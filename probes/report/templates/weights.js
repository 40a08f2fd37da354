// A table of weights opens at its first wrong token, which is often an example's last.

for (const table of document.querySelectorAll(".weights")) {
  const reveal = () => {
    const mark = table.querySelector("mark");
    const scroller = table.querySelector("div");
    if (mark) scroller.scrollLeft = mark.parentElement.offsetLeft - scroller.clientWidth / 2;
  };
  table.addEventListener("toggle", reveal);
  reveal();
}
