// Reduces a double click, a double tap or a held Enter to one activation. The rest of the gesture
// would act on whatever the first activation put under the pointer or the focus.
const DOUBLE_CLICK_MILLISECONDS = 500;
const DOUBLE_CLICK_PIXELS = 40;
let recentClick = null;

function clearRecentClick() {
  clearTimeout(recentClick?.timer);
  recentClick?.button?.removeAttribute("aria-disabled");
  recentClick = null;
}

function filterClick(event) {
  // `detail` is 0 for a keyboard's or a script's click. A video handles its own double click.
  if (!event.detail || event.target.closest("video, .repeatable")) return;
  const { clientX: x, clientY: y } = event;
  const button = event.target.closest("button");
  const isNearby = recentClick && Math.hypot(x - recentClick.x, y - recentClick.y) < DOUBLE_CLICK_PIXELS;
  // Touch screens do not reliably count taps in `detail`.
  if (event.detail > 1 || isNearby || button?.hasAttribute("aria-disabled")) {
    event.stopPropagation();
    event.preventDefault();
  }
  clearRecentClick();
  button?.setAttribute("aria-disabled", "true");
  recentClick = { x, y, button, timer: setTimeout(clearRecentClick, DOUBLE_CLICK_MILLISECONDS) };
}

addEventListener("click", filterClick, true);
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault(), true);
